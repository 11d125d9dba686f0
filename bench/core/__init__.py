"""What all benchmarks share: their inputs, the settings compared, timing and results."""
