"""Documents that are read once, in the transformers host."""
