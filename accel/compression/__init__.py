"""`accel.compress`: a pipeline of stages, each of which stores one part of a bundle."""
