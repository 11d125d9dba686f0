"""Documents that are read alone, and joined at any positions."""
