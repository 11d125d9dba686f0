"""The pretended GPU fails at each fault that it is meant to find."""

import pytest
import torch

from quant.kernels.gpu.launch import Launch
from quant.transfers import Download, Mirror, upload
from tests.card import Card, Forbidden

SYNCS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "bool": lambda x: bool(x.sum() > 0),
    "cpu": lambda x: x.cpu(),
    "mask": lambda x: x[x > 0],
    "masked write": lambda x: x.__setitem__(x > 9, x[:1]),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "equal": lambda x: torch.equal(x, x),
    "new_tensor": lambda x: x.new_tensor([1, 2]),
    "pageable copy": lambda x: x.copy_(torch.arange(4), non_blocking=True),
    "list of indices": lambda x: x[[0, 2]],
    "indices on the host": lambda x: x[torch.tensor([0, 2])],
    "synchronize": lambda x: torch.cuda.synchronize(),
}
MIXED = {
    "operands": lambda x: x + torch.ones(4),
    "cat": lambda x: torch.cat((x, torch.arange(4))),
    "indices": lambda x: torch.ones(4)[x],
    "kernel": lambda x: Launch(upload, (1,), (x, torch.ones(4)), {}).run(),
}


@pytest.fixture(params=[True, False], ids=["values", "meta"])
def card(request):
    with Card(has_values=request.param) as pretended:
        yield pretended


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", SYNCS)
def test_a_sync_is_counted_and_fails_a_step(card, name, mode):
    x = torch.arange(4, device="cuda")
    with mode():
        with card.counting() as counts:
            SYNCS[name](x)
        assert len(counts.syncs) == 1
        with card.strictly(), pytest.raises(Forbidden, match="a step"):
            SYNCS[name](x)


@pytest.mark.parametrize("name", MIXED)
def test_mixed_devices_always_fail(card, name):
    with pytest.raises(Forbidden, match=r"host|two devices"):
        MIXED[name](torch.arange(4, device="cuda"))


def test_transfers_do_not_wait_but_may_not_be_captured(card):
    mirror = Mirror([(3,), (2, 2)], torch.device("cuda"))
    mirror.arrays[1][:] = 5
    with card.counting() as counts:
        mirror.send()
        download = Download(mirror.tensors[1] + upload([1, 2], torch.device("cuda")))
    assert (len(counts.syncs), len(counts.uploads), download.is_ready) == (0, 2, False)
    assert download.tolist() == [[6, 7], [6, 7]]
    with pytest.raises(Forbidden, match="uploads"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        mirror.send()


def test_a_replay_reads_old_addresses_and_runs_no_python():
    with Card():
        state, graph = {"x": torch.ones(2, device="cuda"), "scale": 2}, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = state["x"][1:] * state["scale"]
        assert out.isnan().all()
        state["x"].fill_(3)
        state["scale"] = 5
        graph.replay()
        assert out.tolist() == [6]
        state["x"] = torch.ones(2, device="cuda")
        with pytest.raises(Forbidden, match="freed memory"):
            graph.replay()


def test_nothing_is_left_behind():
    with Card():
        assert torch.ones(1, device="cuda").is_cuda
    assert not torch.cuda.is_available() and torch.accelerator.current_accelerator() is None
    with pytest.raises((AssertionError, NotImplementedError), match="CUDA"):
        torch.ones(1, device="cuda")
