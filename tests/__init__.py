import os

import torch

# Triton reads this when it is imported, and importing transformers can do that.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
