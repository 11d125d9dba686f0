"""Documents that a server reads once, and joins into a cached prefix."""
