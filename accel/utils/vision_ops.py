"""Lets torchvision's CUDA build be imported beside torch's CPU build.

SGLang needs torchvision's Python code even for text, and transformers imports it wherever it is
installed. The import fails only because two operators are undeclared, and nothing calls them.
"""

import functools
import importlib.util
from pathlib import Path

import torch

_SCHEMA = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"


@functools.cache
def declare_if_missing() -> object:
    """Does nothing where torchvision is absent or works. The cache keeps the result alive."""
    package = importlib.util.find_spec("torchvision")
    if package is None or package.origin is None or torch.version.cuda:
        return None
    try:
        torch.ops.load_library(str(Path(package.origin).with_name("_C.so")))
    except OSError:
        if not hasattr(torch.ops.torchvision, "nms"):
            library = torch.library.Library("torchvision", "FRAGMENT")
            for name in ("nms", "qnms"):
                library.define(name + _SCHEMA)
            return library
    return None
