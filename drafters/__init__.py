"""Sources of drafts, the rule that accepts them, and the controller that sets their width."""
