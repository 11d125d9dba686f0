"""Stand-ins for CUDA's graphs, streams and events."""

import itertools
import time
import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.card.tensors import CUDA, Dispatch, Forbidden, OnCard


class _Address:
    """As a real graph, it does not keep the memory alive."""

    def __init__(self, x):
        self._storage = weakref.ref(x.untyped_storage())
        self._layout = (x.storage_offset(), x.shape, x.stride())
        self._kind = {"dtype": x.dtype, "device": x.device}

    def tensor(self):
        if (storage := self._storage()) is None:
            raise Forbidden(f"a graph reads freed memory, of shape {tuple(self._layout[1])}")
        return torch.empty(0, **self._kind).set_(storage, *self._layout)


class Pool:
    pass


class Graph:
    def __init__(self, *unused, **more):
        self._card, self._calls, self._pool = Dispatch.current.card, [], []

    def __reduce__(self):
        raise TypeError("cannot pickle a CUDAGraph")

    def capture_begin(self, pool=None, **unused):
        self._shared, self._workspace = pool or Pool(), None
        assert self._card.capture is None
        self._card.note("captures", "")
        self._card.capture, self._first = self, len(self._card.events)

    def capture_end(self):
        self._card.capture, self.events = None, self._card.events[self._first :]
        self._card.graphs.append(weakref.proxy(self))
        # A capture computes nothing.
        with _disable_current_modes():
            for x in self._pool:
                x.fill_(torch.nan if x.is_floating_point() else 0)

    def pool(self):
        return self._shared

    def add(self, run, args, kwargs, result=None):
        """`args` and `kwargs` are still the card's. A number on the host is passed by value."""

        def frozen(x):
            return _Address(x.local) if isinstance(x, OnCard) else x.clone()

        if run in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            # cuBLAS keeps its workspace, in the pool that was in use when it first needed one.
            self._workspace = self._card.workspace = self._card.workspace or weakref.ref(
                self._shared
            )
        given = {id(x.untyped_storage()) for x in _tensors((args, kwargs))}
        made = {
            n: x for n, x in enumerate(_tensors(result)) if id(x.untyped_storage()) not in given
        }
        self._pool += made.values()
        outs = {n: _Address(x) for n, x in made.items()}
        self._calls.append((run, tree_map_only(torch.Tensor, frozen, (args, kwargs)), outs))

    def replay(self):
        self._card.note("replays", "")
        if self._workspace and not self._workspace():
            raise Forbidden("a graph reads freed memory: cuBLAS's workspace")
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            for run, inputs, outs in self._calls:
                args, kwargs = tree_map_only(_Address, _Address.tensor, inputs)
                results = _tensors(run(*args, **kwargs)) if self._card.has_values else ()
                for place, out in outs.items() if results else ():
                    out.tensor().copy_(results[place])


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


@contextmanager
def capturing(cuda_graph, pool=None, *unused, **more):
    synchronize()
    cuda_graph.capture_begin(pool)
    try:
        yield
    finally:
        cuda_graph.capture_end()


def synchronize(*unused):
    Dispatch.current.card.note("syncs", "synchronize")


class Stream:
    device, _ids = CUDA, itertools.count()
    synchronize = synchronize

    def __init__(self, *unused, **more):
        self.cuda_stream = self.stream_id = next(self._ids)

    def wait_stream(self, other):
        pass

    wait_event = wait_stream

    def record_event(self):
        (event := Event()).record()
        return event


class Event:
    """The work before it is known to be done only once the host has waited for it, or for more."""

    def __init__(self, enable_timing=False, **unused):
        self._card, self._is_timed = Dispatch.current.card, enable_timing
        self._time, self._place = None, 0

    def record(self, stream=None):
        self._card.note("marks", "")
        self._time, self._place = time.perf_counter(), len(self._card.events)

    def query(self):
        return self._card.completed >= self._place

    def synchronize(self):
        if not self.query():
            self._card.note("syncs", "an event")
            self._card.completed = self._place

    def wait(self, stream=None):
        pass

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed and self.query() and end.query()):
            raise Forbidden("both events must be timed and complete")
        return 1e3 * (end._time - self._time)
