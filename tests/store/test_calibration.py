import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from kvcache.calibration import balanced, hadamard, oscar
from kvcache.calibration.moments import LayerRecorder, MomentSum
from kvcache.calibration.observed import AttentionLayer
from kvcache.calibration.rope import Rope
from kvcache.kernels import attend
from kvcache.layer import LayerSpec
from kvcache.quantization.basis import Drift, Transform
from kvcache.quantization.codecs import Codec, Format
from quant import transforms
from quant.kernels.rope import rotate
from tests.pages import Paged, dense_attention
from tests.tiny import error

DIM = 64
FREQUENCIES = 1e4 ** -torch.linspace(0, 1, DIM // 2)


def at(rows, first):
    angles = torch.outer(first + torch.arange(len(rows)), FREQUENCIES).repeat(1, 2)
    return rotate(rows, angles.cos(), angles.sin())


def moments(rows, frequencies=None, context=1):
    rope = None if frequencies is None else Rope.in_halves(frequencies)
    recorder = LayerRecorder(AttentionLayer(DIM**-0.5, rope, None), context)
    recorder.add(*rows)
    return recorder.result()


def attention_error(transform, bits, queries, keys, values):
    storage = Format(Codec(bits), Codec(bits))
    paged = Paged(LayerSpec(1, keys.shape[-1], storage, transform), 1, len(keys))
    out = attend(paged.layer, paged.append([len(keys)], keys, values), queries, DIM**-0.5)
    return error(out[100:], dense_attention(queries, keys, values, DIM**-0.5)[100:])


@pytest.mark.parametrize("size", [64, 80, 96, 128, 192, 256])
def test_the_rotation_is_orthogonal_and_spreads_every_channel(size):
    matrix = transforms.signed_hadamard(size)
    assert_close(matrix @ matrix.T, torch.eye(size).double())
    assert matrix.abs().max() <= (2 / size) ** 0.5 + 1e-12
    assert (torch.ones(size).double() @ matrix).abs().max() < 4.5


def test_the_average_over_positions_equals_turning_by_each():
    rows, once, everywhere = torch.randn(6, 2, DIM) + 3, MomentSum(), MomentSum()
    once.add(rows)
    for row in rows:
        everywhere.add(at(row.expand(700, -1, -1), 0))
    closed = once.result().over_positions(Rope.in_halves(FREQUENCIES), 700)
    assert_close(vars(closed), vars(everywhere.result()), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "order",
    [range(DIM), [*range(0, DIM, 2), *range(1, DIM, 2)], torch.randperm(DIM).tolist()],
    ids=["halves", "interleaved", "shuffled"],
)
@pytest.mark.parametrize("turning", [DIM // 2, 4])
def test_any_layout_of_rope_is_measured_and_averaged(order, turning):
    rope = Rope(FREQUENCIES * (torch.arange(DIM // 2) < turning), torch.tensor(order))
    row, places, every = torch.randn(1, 2, DIM) + 3, Rope.probe_positions(700), torch.arange(700)
    found = Rope.measure(rope.undone(row.expand(len(places), -1, -1), -places), places)
    turned, once, everywhere = (
        rope.undone(row.expand(700, -1, -1), -every),
        MomentSum(),
        MomentSum(),
    )
    assert_close(found.undone(turned, every), row.expand(700, -1, -1), atol=1e-3, rtol=0)
    once.add(row)
    everywhere.add(turned)
    assert_close(
        vars(once.result().over_positions(found, 700)), vars(everywhere.result()), atol=1e-2, rtol=0
    )
    corners, left = once.result().in_steps(found, 11, 64)
    rest = turned[:, 0] - Drift(corners.float(), 1).at(0, every)
    assert float(rest.square().sum(1).mean()) == pytest.approx(
        float(left.second[0].trace()), rel=0.02
    )


def test_keys_that_do_not_rotate_have_no_rope():
    places = Rope.probe_positions(700)
    assert Rope.measure(torch.randn(1, 2, DIM).expand(len(places), -1, -1), places) is None
    assert Rope.measure(torch.randn(len(places), 2, DIM), places) is None


def test_weighting_by_attention_spares_the_tokens_that_get_it():
    """As in OLMo-2, a few tokens draw the attention, and their values lack the others' mean."""
    queries, keys, values = torch.randn(3, 600, 1, DIM)
    queries[..., 0], keys[::20, :, 0] = 8, 6
    values = (values + 3) * torch.where(torch.arange(600) % 20 == 0, 0.05, 1)[:, None, None]
    errors = []
    for is_weighted in (True, False):
        recorder = LayerRecorder(AttentionLayer(DIM**-0.5, None, None), 600, is_weighted)
        recorder.add(queries[:300], keys[:300], values[:300])
        transform = balanced.fit(recorder.result(), torch.eye(DIM))
        errors.append(attention_error(transform, 2, queries[300:], keys[300:], values[300:]))
    assert errors[0] < 0.8 * errors[1]


def test_centring_makes_a_large_key_bias_harmless():
    queries, keys, values = torch.randn(3, 400, 1, DIM)
    biased = keys + 300 * (torch.arange(DIM) < 4)
    plain, centred = (
        attention_error(hadamard.fit(moments((queries, k, values))), 4, queries, k, values)
        for k in (keys, biased)
    )
    assert centred == pytest.approx(plain, rel=0.05)
    assert attention_error(Transform(), 4, queries, biased, values) > 4 * plain


def test_balancing_beats_a_rotation_far_from_where_it_was_fitted():
    spread = torch.logspace(-0.7, 0.7, DIM // 2).repeat(2)
    mean = 4 * torch.randn(DIM) * (FREQUENCIES < 2e-3).repeat(2)

    def sample(first):
        queries, keys, values = torch.randn(3, 600, 1, DIM)
        return at(queries / spread, first), at(keys * spread + mean, first), values

    seen, far = sample(0), sample(7000)
    averaged = moments(seen, FREQUENCIES, 8192)
    ours = attention_error(balanced.fit(averaged, torch.eye(DIM)), 4, *far)
    assert ours < 0.5 * attention_error(hadamard.fit(averaged), 4, *far)
    assert ours < 0.9 * attention_error(balanced.fit(moments(seen), torch.eye(DIM)), 4, *far)


def test_balancing_reaches_the_least_noise_with_equal_channels():
    signal, reader = ((x @ x.T) for x in torch.randn(2, 32, 64).double())
    matrix = transforms.balance(signal, reader)
    stored, inverse = matrix.T @ signal @ matrix, torch.linalg.inv(matrix)
    bound = torch.linalg.eigvals(signal @ reader).real.sqrt().sum() ** 2
    assert_close(stored.trace() * (inverse @ reader @ inverse.T).trace(), bound)
    assert_close(stored.diagonal(), stored.diagonal().mean().expand(32))


def test_dead_channels_and_heads_leave_the_transform_invertible():
    rows = torch.randn(3, 50, 2, DIM)
    rows[:, :, 0], rows[:, :, 1, :10] = 0, 0
    transform = balanced.fit(moments(rows), torch.randn(20, 2 * DIM))
    for basis in (transform.keys, transform.values):
        assert_close(
            basis.encode @ basis.decode.mT, torch.eye(DIM).repeat(2, 1, 1), atol=1e-3, rtol=0
        )


def fit_on_two_threads(dim):
    torch.set_num_threads(2)
    torch.manual_seed(0)
    return balanced.fit(moments(torch.randn(3, 600, 4, dim)), torch.randn(600, 4 * dim))


@pytest.mark.slow
def test_wide_heads_are_inverted_after_set_num_threads():
    # The call changes MKL for the rest of its process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        transform = pool.submit(fit_on_two_threads, 256).result()
    for basis in (transform.keys, transform.values):
        assert_close(basis.encode @ basis.decode.mT, torch.eye(256).repeat(4, 1, 1))


def test_oscar_levels_the_query_moment_and_weights_values_by_their_keys():
    queries, keys, values = torch.randn(3, 500, 1, DIM) * torch.logspace(-1, 1, DIM)
    recorder = oscar.Recorder()
    recorder.add_queries(queries, keys, values)
    recorder.add_values(queries, keys, values)
    key_basis, value_basis = recorder.result()
    weights = (keys[:, 0] @ queries[:, 0].T).square().mean(1, keepdim=True)
    for basis, rows in ((key_basis, queries[:, 0]), (value_basis, values[:, 0] * weights.sqrt())):
        energy = basis.store(rows, 0).square().sum(0)
        assert_close(energy, energy.mean().expand(DIM), rtol=1e-3, atol=0)
        assert basis.mean is None
