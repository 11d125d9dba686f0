"""Prints the learner's resident MB after each step: python -m tests.learning.memory MODEL STEPS.

Torch sends bfloat16 products to oneDNN only on some CPUs. This sends them there on any.
"""

import random
import sys

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accel.io.checkpoint import Checkpoint
from accel.train.online.loop import fresh_shape
from accel.utils.onednn import limit_kernel_caches
from drafters.dflash.shape import Tables
from drafters.online.learner import Learner
from drafters.online.recording import Transcript
from drafters.online.replay import Replay
from drafters.train import loop
from drafters.train.examples import Example
from quant.weights import Weight

TRAFFIC_BYTES = 12_000_000


def product(left, right):
    parts = (x.float().contiguous().to_mkldnn() for x in (left, right.T))
    return torch.ops.aten.mkldnn_linear(*parts).to_dense().to(left.dtype)


class OnOneDNN(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default and args[0].numel():
            return product(*args)
        if function is torch.ops.aten.bmm.default:
            return torch.stack(list(map(product, *args)))
        return function(*args, **kwargs or {})


def traffic(shape):
    replay, chance = Replay(1 << 30), random.Random(0)
    while replay.nbytes < TRAFFIC_BYTES:
        answer = chance.randint(8, 200)
        length = answer + chance.randint(10, 300)
        example = Example(
            torch.randint(shape.vocabulary, (length,)),
            torch.randn(length - 1, len(shape.layer_ids), shape.hidden).bfloat16(),
            torch.randint(shape.vocabulary, (answer, 8)).int(),
            torch.randn(answer, 8),
        )
        failed = torch.zeros(answer - 1, dtype=torch.bool)
        replay.add(Transcript(example, failed, chance.random() < 1 / 8))
    return replay


if __name__ == "__main__":
    limit_kernel_caches()
    loop.multiplies_bfloat16 = lambda device: True
    shape = fresh_shape(Checkpoint.find(sys.argv[1]), "cpu")
    table = Weight(torch.randn(shape.vocabulary, shape.hidden) / 10)
    learner = Learner(shape, Tables(table, table), None, traffic(shape), 0, 0.003, 6)
    with OnOneDNN():
        for _ in range(int(sys.argv[2])):
            learner.step()
            sys.stdout.write(f"{psutil.Process().memory_info().rss // 10**6}\n")
