"""Limits oneDNN's kernel caches during training on a CPU. It imports no torch."""

import os

# oneDNN, which multiplies bfloat16, keeps a kernel of about 1 MB for each of the last 1,024 shapes.
# Most of a step's shapes never recur, and this is enough for those that do.
KEPT_KERNELS = 128


def limit_kernel_caches() -> None:
    """Call this before the first matmul, which is when oneDNN reads the variables."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(KEPT_KERNELS))
