"""A student computes as its stored tensors do, and has the gradients that autograd would give."""

import pydoc_data.topics
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import accel
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.distillation import targets
from accel.compression.weights.distillation.student import Student
from accel.compression.weights.distillation.trainer import Trainer, held_out_kl
from accel.compression.weights.streamed import StreamedModel
from accel.io.checkpoint import Checkpoint
from quant import trainable
from quant.methods import WEIGHT_FORMATS
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.* ruins this model", "ignore:the experts stay")
CPU = torch.device("cpu")
PLAIN, BRIEF = {"calibration_tokens": 0}, {"calibration_tokens": 256}


def source_of(folder):
    return DenseCheckpoint(Checkpoint.find(folder), True)


def student_of(source, folder):
    return Student(source_of(source), folder, Checkpoint.find(folder).packing, CPU, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"weights": "int3", "head": "archead", **BRIEF}),
        ("gpt2", {"weights": "int4", **PLAIN}),
        ("gemma3", {"weights": "int6", **PLAIN}),
        ("qwen2", {"weights": "int8", **PLAIN}),
        ("qwen3_moe", {"weights": "nvfp4", **PLAIN}),
        ("llama3", {"weights": "rrq", "max_weight_bits": 6, **PLAIN}),
        ("wide qwen3_moe", {"low_rank": 0.8, **BRIEF}),
        ("wide llama", {"low_rank": 0.8, "weights": "int3", **BRIEF}),
    ],
    ids=str,
)
def test_a_changed_student_computes_as_its_stored_tensors_do(small, tmp_path, name, options):
    folder, ids = accel.compress(small(name), tmp_path / "packed", **options), tiny.ids(2, 24)
    student, tensors = student_of(small(name), folder), load_file(folder / "model.safetensors")
    student.train_weights()
    assert all(torch.equal(x, tensors[key]) for key, x in student.stored())

    parameters = {k: x for own in student.parameters().values() for k, x in own.items()}
    student.logits(ids, None).square().sum().backward()
    assert all(x.grad.any() for x in parameters.values())
    spread = {key: 0.3 if key.endswith(("latent", "dense")) else 0.05 for key in parameters}
    student.restore({k: x + spread[k] * torch.randn_like(x) for k, x in student.state().items()})
    stored = dict(student.stored())
    assert all(
        (x.dtype, x.shape) == (tensors[k].dtype, tensors[k].shape) for k, x in stored.items()
    )
    assert not any(torch.equal(x, tensors[key]) for key, x in stored.items())

    changed = shutil.copytree(folder, tmp_path / "changed")
    save_file(tensors | stored, changed / "model.safetensors", {"format": "pt"})
    for width in Checkpoint.find(folder).packing.widths or [None]:
        bits = {"weight_bits": width, "activation_bits": 16 if "weights" in options else None}
        with torch.no_grad():
            loaded = accel.load(changed, kv="exact", dtype="float32", **bits)
            assert tiny.error(student.logits(ids, width), loaded(ids).logits) < 2e-3


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "int3", **PLAIN},
        pytest.param({"low_rank": 0.8, "calibration_tokens": 1024}, marks=pytest.mark.exhaustive),
    ],
    ids=["int3", "low_rank"],
)
def test_the_first_steps_help_a_real_model(smol, tmp_path, options):
    """A tiny model bears rates at which a real one diverges."""
    folder = accel.compress(smol.folder, tmp_path / "packed", **options)
    source, student = source_of(smol.folder), student_of(smol.folder, folder)
    ids = source.checkpoint.tokenizer(pydoc_data.topics.topics["assignment"]).input_ids[:1024]
    teacher = StreamedModel(source, CPU, torch.float32)
    found = targets.predict(teacher, source, torch.tensor(ids).view(8, 128), lambda: None)
    given = (student, found.rows(slice(6, 8)), [None], lambda: True)
    [first] = held_out_kl(*given)
    student.train_weights()
    is_plainly_rounded = not options["calibration_tokens"]
    trainer = Trainer(student, [found.rows(slice(6))], {None: first}, 0, is_plainly_rounded)
    for step in range(6):
        trainer.step(step / 6, 6)
    assert held_out_kl(*given)[0] < 0.9 * first


def test_recomputed_layers_give_the_same_gradients(small, tmp_path):
    folder = accel.compress(small("llama"), tmp_path / "packed", weights="int4", **PLAIN)
    student, ids = student_of(small("llama"), folder), tiny.ids(2, 24)
    parameters = [x for own in student.parameters().values() for x in own.values()]
    kept = torch.autograd.grad(student.logits(ids, None).square().sum(), parameters)
    student.recompute_layers()
    recomputed = torch.autograd.grad(student.logits(ids, None).square().sum(), parameters)
    torch.testing.assert_close(recomputed, kept)


@pytest.mark.parametrize("method", ["int3", "int6", "nvfp4", "rrq"])
def test_a_product_has_the_gradients_of_its_decoded_matrix(method, monkeypatch):
    monkeypatch.setattr(trainable, "CPU_SLAB", 1000)
    tensors, grid = WEIGHT_FORMATS[method]().pack(torch.randn(40, 128), torch.empty(0))
    if grid:
        matrix = trainable.scaled_matrix(grid, tensors, 128, CPU)
    else:
        matrix = trainable.NestedMatrix(64, tensors, 128, CPU)
    matrix.train_weights()
    x, of_out = torch.randn(9, 128, requires_grad=True), torch.randn(9, 20)
    inputs = [x, matrix.latent, *matrix.gains.values()]
    # Two experts.
    actual = matrix.product(x, [(4, range(20)), (5, range(20, 40))], None)

    step, offset = matrix._steps(None)
    values = matrix.latent.unflatten(1, (step.shape[1], -1)) * step[..., None]
    values = (values if offset is None else values + offset[..., None]).flatten(1)
    expected = torch.cat((x[:4] @ values[:20].T, x[4:] @ values[20:].T))
    assert tiny.error(actual, expected) < 1e-5
    gradients = (torch.autograd.grad(out, inputs, of_out) for out in (actual, expected))
    assert all(tiny.error(*pair) < 1e-5 for pair in zip(*gradients, strict=True))


def test_the_cached_kl_is_just_below_the_whole_one_and_has_autograds_gradient(small):
    source, ids = source_of(small("llama")), tiny.ids(3, 20)
    found = targets.predict(StreamedModel(source, CPU, torch.float32), source, ids, lambda: None)
    teacher = tiny.plain(small("llama"))(ids).logits.detach()
    logits = (teacher + 0.5 * torch.randn_like(teacher)).requires_grad_()
    kl = targets.summed_kl(logits, found, 0.25)
    assert 0.7 < float(kl) / ids.numel() / tiny.kl(logits, teacher) < 1

    def lumped(logits):
        top = logits.softmax(2).gather(2, found.likeliest.long())
        return torch.cat((top, 1 - top.sum(2, keepdim=True)), 2)

    expected = (lumped(teacher) * (lumped(teacher) / lumped(logits)).log()).sum()
    assert float(kl) == pytest.approx(expected.item(), rel=0.01)
    assert tiny.error(logits.grad, torch.autograd.grad(0.25 * expected, logits)[0]) < 0.01
