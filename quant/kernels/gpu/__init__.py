"""The Triton back ends. Importing this package imports nothing."""
