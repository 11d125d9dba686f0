"""The Triton forms. Importing this package imports nothing."""
