"""Serving on any CPU, without SGLang's compiled kernels."""
