"""`accel serve --learn`: the trainer's process, its link to a server, and its folder."""
