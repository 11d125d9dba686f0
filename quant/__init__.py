"""Weights, transforms and the native library. Tensors in, tensors out."""
