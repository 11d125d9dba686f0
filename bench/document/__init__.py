"""`accel-bench document`: the whole stack and its peers, answering requests about a long text."""
