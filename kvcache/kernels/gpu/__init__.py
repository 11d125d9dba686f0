"""The operators' Triton back ends, which are imported on first use."""
