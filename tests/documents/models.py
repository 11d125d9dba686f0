"""Bundles for tiny models, and a plain reference for documents that are read apart."""

import itertools
from dataclasses import replace

import torch
import transformers

import accel
from accel.compression.parts import open_bundle, write_bundle
from accel.compression.stages.documents import DocumentsPart
from accel.io.checkpoint import Checkpoint
from drafters.self_drafting.lora import PRODUCTS
from kvcache.documents.readings import readings_of
from tests import tiny

NAMES = {field: name for product in PRODUCTS for field, name in product.items()}


def with_random_adapters(source, folder, method):
    """Large ones, so that a test notices where they are missing."""
    trained = accel.compress(source, f"{folder}-trained", documents=method, document_minutes=0.001)
    part, seeded = DocumentsPart.of(open_bundle(trained)), torch.Generator().manual_seed(0)
    weights = {
        name: (0.15 * torch.randn(x.shape, generator=seeded)).bfloat16()
        for name, x in sorted(part.weights.items())
    }
    write_bundle(folder, Checkpoint.find(source), [replace(part, weights=weights)])
    return folder


def merged(source, bundle, is_reading=False):
    """transformers' own model, with the bundle's adapters in its weights."""
    plain, part = tiny.plain(source), DocumentsPart.of(open_bundle(bundle))
    for index, layer in enumerate(plain.model.layers):
        for field, (down, up) in part.adapters(index, is_reading).items():
            layer.get_submodule(NAMES[field]).weight.data += up.float() @ down.float()
    return plain


@torch.no_grad()
def joined_by_transformers(plain, parts, reader=None):
    """A stock cache for the parts: each is read alone, at the positions where it will stand."""
    bos, texts = plain.config.bos_token_id, [list(map(int, part)) for part in parts]
    apart = (readings_of(ids, bos, texts[0][0] == bos) for ids in texts[1:])
    cache = transformers.DynamicCache()
    for ids, skipped in itertools.chain([(texts[0], 0)], *apart):
        if len(ids) > skipped:
            positions = torch.arange(len(ids))[None] + cache.get_seq_length() - skipped
            own = transformers.DynamicCache()
            tiny.forward(
                reader if reader and skipped else plain,
                torch.tensor([ids]),
                own,
                position_ids=positions,
            )
            for index, layer in enumerate(own.layers):
                cache.update(layer.keys[:, :, skipped:], layer.values[:, :, skipped:], index)
    return cache
