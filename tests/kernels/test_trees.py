"""Each token of a tree gets what single steps along its path would give."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from kvcache.kernels import attend, keep_paths, write
from kvcache.layer import LayerSpec
from kvcache.trees import chain, path_to
from quant import native
from tests.backends import is_triton
from tests.kernels.test_attention import FORMATS, tolerance
from tests.pages import Paged, buffers, random_transform

CASES = {name: (name, {}) for name in FORMATS} | {
    "window": ("int4", {"window": 5}),
    "chunks": ("exact", {"window": 64, "is_chunked": True}),
    "drift": ("int2", {"drift": (9, 1)}),
    "drift in the pool": ("k4v2-no-window", {"drift": (9, 1)}),
    "latent": ("int4", {"is_latent": True}),
    "narrow values": ("k8v4", {"value_dim": 16, "softcap": 3.0}),
}
every_case = pytest.mark.parametrize("case", CASES)
# Among the sinks, across the end of a page, and where the residual window has wrapped.
LENGTHS, COUNTS, GROUP = [1, 59, 0, 250], [9, 32, 0, 14], 5


def random_tree(count, seed):
    rng, masks = random.Random(seed), [0][:count]
    for index in range(1, count):
        parent = rng.choice([index - 1, index - 1, rng.randrange(index)])
        masks.append(masks[parent] | 1 << parent)
    return masks


class Grown:
    """Sequences that have each been given a tree."""

    def __init__(self, case):
        name, options = CASES[case]
        options = dict(options)
        transform = random_transform(2, 32, options.get("value_dim"), options.pop("drift", None))
        self.spec = spec = LayerSpec(2, 32, FORMATS[name], transform, **options)
        self.paged = Paged(spec, len(LENGTHS), 320)
        with native.use_backend(native.REFERENCE):
            self.paged.append(LENGTHS)
        self.before = copy.deepcopy(self.paged)
        self.trees = [random_tree(count, count) for count in COUNTS]
        masks = torch.tensor([mask for tree in self.trees for mask in tree], dtype=torch.int32)
        self.batch = replace(self.paged.batch(COUNTS), ancestors=masks)
        self.queries = torch.randn(len(masks), 2 * GROUP, 32)
        self.kv = [torch.randn(len(masks), 2, dim) for dim in (32, spec.value_dim)]
        write(self.paged.layer, self.batch, *self.kv)

    def tokens(self, paths):
        return [sum(COUNTS[:row]) + index for row, path in enumerate(paths) for index in path]


@every_case
def test_every_backend_matches_the_reference(fast_backend, case):
    grown = Grown(case)
    out = attend(grown.paged.layer, grown.batch, grown.queries, 0.2)
    with native.use_backend(native.REFERENCE):
        expected = attend(grown.paged.layer, grown.batch, grown.queries, 0.2)
    limit = tolerance(grown.spec.format, fast_backend)
    assert ((out - expected).norm(dim=-1) <= limit * expected.norm(dim=-1)).all()


@every_case
def test_a_path_is_read_and_kept_as_if_it_had_come_alone(page_backend, case):
    grown, is_native = Grown(case), page_backend in native.NATIVE_BACKENDS
    out = attend(grown.paged.layer, grown.batch, grown.queries, 0.2)
    for leaf in [-1] if is_triton(page_backend) else range(-1, -33, -1 if is_native else -11):
        paths = [path_to(tree, leaf % len(tree)) if tree else [] for tree in grown.trees]
        tokens, counts, alone = grown.tokens(paths), [*map(len, paths)], copy.deepcopy(grown.before)
        batch = alone.append(counts, *(part[tokens] for part in grown.kv))
        expected = attend(alone.layer, batch, grown.queries[tokens], 0.2)
        # The CPU's kernels agree to the last bit, so that no later rounding can differ.
        limit = 0 if is_native else 0.05 if is_triton(page_backend) else 1e-5
        assert_close(out[tokens], expected, atol=limit, rtol=0)

        kept = copy.deepcopy(grown.paged.layer)
        keep_paths([(kept, grown.batch)], paths)
        assert_close(attend(kept, batch, grown.queries[tokens], 0.2), expected, atol=1e-5, rtol=0)


def test_a_chain_is_a_tree(page_backend):
    paged, queries = Paged(LayerSpec(2, 32, FORMATS["int4"]), 1, 200), torch.randn(12, 2, 32)
    paged.append([120])
    batch = paged.append([12])
    tree = replace(batch, ancestors=torch.tensor(chain(12), dtype=torch.int32))
    assert_close(attend(paged.layer, tree, queries, 0.2), attend(paged.layer, batch, queries, 0.2))
    before = [data.clone() for data in buffers(paged.layer)]
    keep_paths([(paged.layer, tree)], [range(5)])
    assert all(map(torch.equal, buffers(paged.layer), before))


@pytest.mark.parametrize("masks", [[1, 1, 3], [0, 0, 1], [0, 1, 2], [0, 1, 5], [0, 1, -1], [0, 1]])
def test_native_kernels_refuse_what_is_no_tree(native_backend, masks):
    paged = Paged(LayerSpec(1, 32), 1, 64)
    batch = replace(paged.append([3]), ancestors=torch.tensor(masks, dtype=torch.int32))
    with pytest.raises(ValueError, match="ancestors"):
        attend(paged.layer, batch, torch.randn(3, 1, 32), 0.2)


@pytest.mark.parametrize("path", [[0, 3], [0, -1]])
def test_native_kernels_refuse_a_path_outside_the_tree(native_backend, path):
    paged = Paged(LayerSpec(1, 32), 1, 64)
    with pytest.raises(ValueError, match="path is out of range"):
        keep_paths([(paged.layer, paged.append([3]))], [path])
