"""What only the Triton back end has. `test_attention.py` has the tests that all share."""

import copy
import dataclasses
import re

import numpy as np
import pytest
import torch

import accel
from accel.compression.stages.kv import KVPart
from accel.config.kv import KVSettings
from accel.hf import model as host
from accel.hf.adoption import adopt
from accel.resolve import Parts
from kvcache.kernels import attend, attend_partly, write_and_attend
from kvcache.layer import Layer, LayerSpec, addresses_of
from quant import native
from quant.kernels import backends
from tests import tiny
from tests.backends import TRITON, running_in
from tests.kernels.test_attention import FORMATS, reference
from tests.pages import Paged, buffers, random_transform
from tests.tiny import error

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_triton():
    with running_in(TRITON):
        yield


def filled(name, tokens, heads=1, dim=64):
    paged = Paged(LayerSpec(heads, dim, FORMATS[name], random_transform(heads, dim)), 1, tokens + 9)
    with native.use_backend(native.REFERENCE):
        paged.append([tokens])
    return paged


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_goes_in_and_out(dtype):
    paged = filled("int4", 300)
    queries, keys, values = torch.randn(3, 2, 1, 64, dtype=dtype)
    batch = paged.append([2], keys, values)
    out = attend(paged.layer, batch, queries, 0.125)
    assert out.dtype is dtype
    assert (
        error(out.float(), reference(paged.layer, batch, queries.float(), 0.125, written=True)[0])
        < 0.02
    )


@pytest.mark.parametrize("programs", [1, 3, 40])
@pytest.mark.parametrize("shape", [(8, 1, 32), (16, 2, 64), (32, 4, 32)], ids=str)
def test_the_launch_does_not_change_the_result(programs, shape):
    paged = filled("int2", 1200)
    arguments = (paged.layer, paged.append([3]), torch.randn(3, 4, 64), 0.125)
    changes = dict(zip(("rows", "warps", "tokens"), shape, strict=True))
    with backends.use_triton(programs=programs, **changes):
        actual = attend_partly(*arguments, written=True)
    torch.testing.assert_close(actual, reference(*arguments, written=True), atol=0.02, rtol=0)


def test_pages_beyond_four_gigabytes_are_reached():
    """The pool's other pages are never touched, so on a CPU they take no memory."""
    paged = Paged(LayerSpec(1, 128, FORMATS["k4v2-no-window"]), 1, 128)
    rows = torch.randn(3, 100, 1, 128)

    def attended():
        paged.lengths.zero_()
        paged.append([99], rows[1, :99], rows[2, :99])
        return attend(paged.layer, paged.append([1], rows[1, 99:], rows[2, 99:]), rows[0, 99:], 0.1)

    near = attended()
    far = 2**32 // paged.layer.keys.data.shape[1] + 1
    paged.layer.grow(far + 2, 1)
    paged.table += far
    assert torch.equal(attended(), near)
    assert paged.layer.keys.data[far:].any()


@pytest.mark.parametrize("name", ["int4", "exact"])
def test_a_padded_step_finds_its_pages_through_addresses(name):
    """As in a CUDA graph: an empty layer and table, idle sequences, spare rows, a loose bound."""
    paged = Paged(LayerSpec(2, 32, FORMATS[name], random_transform(2, 32)), 4, 400)
    with native.use_backend(native.REFERENCE):
        paged.append([390, 0, 70, 0])
    plain, counts = copy.deepcopy(paged), [2, 0, 5, 0]
    rows = [torch.randn(20, heads, 32) for heads in (6, 2, 2)]
    expected = write_and_attend(
        plain.layer, plain.batch(counts), "decode", *(x[:7] for x in rows), 0.2
    )
    for x in rows:
        x[7:] = torch.nan
    paged.table[1::2] = 2**30
    batch = dataclasses.replace(
        paged.batch(counts),
        table=paged.table[..., :0],
        max_tokens=32,
        addresses=torch.tensor(addresses_of(paged.layer, paged.table)),
    )
    out = write_and_attend(Layer(paged.layer.spec, rows[0].device), batch, "decode", *rows, 0.2)
    torch.testing.assert_close(out[:7], expected, atol=2e-3, rtol=0)
    assert not out[7:].any()
    assert all(map(torch.equal, buffers(paged.layer), buffers(plain.layer)))


@pytest.mark.parametrize("part", ["table", "lengths", "offsets", "residuals"])
def test_a_batch_of_the_wrong_type_is_refused(part):
    paged = filled("int4", 10)
    batch = paged.append([1])
    wrong = dataclasses.replace(batch, **{part: getattr(batch, part).long()})
    with pytest.raises(ValueError, match="not int32"):
        attend(paged.layer, wrong, torch.randn(1, 1, 64), 0.1)


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_the_transformers_host_runs_on_them(name):
    plain = tiny.model(name).to(torch.get_default_device())
    model = adopt(copy.deepcopy(plain))
    ids = torch.randint(3, 256, (1, 40))
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(ids, **options), plain.generate(ids, **options))
    assert accel.stats(model).kernels == "triton"

    def logits():
        options.update(output_logits=True, return_dict_in_generate=True, max_new_tokens=2)
        return torch.cat(model.generate(ids, **options).logits)

    with native.use_backend(native.REFERENCE):
        host.use_parts(
            model,
            Parts(KVPart(KVSettings.resolve({"kv": "int4", "recent": 4}), probe=ids[0].tolist())),
        )
        expected = logits()
    assert error(logits(), expected) < 0.02


def as_floats(words, dtype):
    return torch.from_numpy(words.view(np.int16)).view(dtype).double()


def run_ptx(text, registers):
    """The few instructions that the kernels use, as NVIDIA's PTX manual defines them."""

    def read(operand):
        return registers[operand] if operand in registers else np.uint32(int(operand, 0))

    for name, operands in re.findall(r"(?<![\w.])([a-z][\w.]+) ([^;]+);", text):
        target, *sources = operands.split(", ")
        a, b, c, table = [*map(read, sources), None, None, None][:4]
        if name == "mov.b32":
            result = a
        elif name == "shl.b32":
            result = a << b
        elif name == "lop3.b32":
            cases = [i for i in range(8) if table >> i & 1]
            result = sum(
                (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in cases
            )
        elif name == "prmt.b32":
            eight = [word >> 8 * i & 255 for word in (a, b) for i in range(4)]
            result = sum(eight[c >> 4 * i & 7] << 8 * i for i in range(4))
        elif name == "and.b32":
            result = a & b
        else:
            dtype = {"fma.rn.f16x2": torch.float16, "fma.rn.bf16x2": torch.bfloat16}[name]
            x, y, z = (as_floats(np.full_like(a, n), dtype) for n in (a, b, c))
            result = (x * y + z).to(dtype).view(torch.int16).numpy().view(np.uint32)
        registers[target] = result
    return registers


@pytest.mark.parametrize(
    ("bits", "field"), [(bits, field) for bits in (2, 4, 8) for field in range(8 // bits)]
)
def test_the_assembly_computes_what_its_plain_twin_does(bits, field):
    from kvcache.kernels.gpu import numbers

    data = np.random.default_rng(0).permutation(np.arange(4096) % 256).astype(np.uint8)
    codes = data.astype(int) >> field * bits & 2**bits - 1

    done = run_ptx(numbers.integer_assembly(bits, field), {"$1": data.view(np.uint32)})
    levels = codes - 128 if bits == 8 else (codes - (2**bits - 1) / 2) * 2 ** (8 - bits)
    assert (done["$0"].view(np.int8) == levels).all()

    for dtype in (torch.float16, torch.bfloat16):
        text = numbers.half_assembly(bits, field, dtype is torch.bfloat16)
        done = run_ptx(text.replace(".reg .b32 x, t, g, c;", ""), {"$2": data.view(np.uint32)})
        halves = as_floats(np.stack((done["$0"], done["$1"]), 1).flatten(), dtype).numpy()
        unit = numbers.half_unit(dtype is torch.bfloat16)
        assert (halves * unit == codes - (2**bits - 1) / 2).all()
