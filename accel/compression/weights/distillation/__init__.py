"""Quantization-aware distillation (QAD, arXiv 2601.20088): the source teaches the packed model."""
