"""Writes a packed checkpoint's tensors and config."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.recipe import PackedMatrix, Recipe
from accel.io import public_files, shards
from accel.io.json_files import write_json
from accel.io.packing_config import HEAD, SHORTLIST, TIED, MatrixConfig, PackingConfig
from quant.methods import WEIGHT_FORMATS


def write_checkpoint(
    folder: Path,
    source: DenseCheckpoint,
    recipe: Recipe,
    matrix_of: Callable[[str], PackedMatrix],
    progress: Callable[[int, int], None],
) -> PackingConfig:
    methods = recipe.methods(source)
    modules: dict[str, MatrixConfig] = {}

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for done, name in enumerate(methods):
            progress(done, len(methods))
            # A left factor brings its right one, unless a sibling has.
            own: str | None = name
            while own and own not in modules:
                modules[own], parts = matrix_of(own)
                yield from ((f"{own}.{suffix}", tensor) for suffix, tensor in parts.items())
                own = modules[own].right
        progress(len(methods), len(methods))
        yield from source.others(methods)

    shards.write(folder, tensors())
    has_table = source.is_tied and methods[source.embedding] != TIED
    if has_table:
        modules[source.head] = replace(modules[source.head], exact=source.embedding)
    widths = WEIGHT_FORMATS[recipe.weights].widths if recipe.weights else ()
    packing = PackingConfig(
        modules,
        source.checkpoint.fingerprint(),
        recipe.weight_bits or recipe.max_weight_bits or max(widths, default=None),
        SHORTLIST if has_table else None,
        body=source.body,
        head=None if source.head == HEAD else source.head,
        max_weight_bits=recipe.max_weight_bits,
    )
    if (generation := source.checkpoint.folder / "generation_config.json").exists():
        public_files.copy([generation.name], generation.parent, folder)
    write_config(folder, source, packing)
    return packing


def write_config(folder: Path, source: DenseCheckpoint, packing: PackingConfig) -> None:
    config = public_files.without_places(source.config()) | {
        "quantization_config": packing.as_config()
    }
    # Otherwise a host would put the table in the packed head's place.
    for part in (config, config.get("text_config") or {}):
        part["tie_word_embeddings"] = False
    write_json(folder / "config.json", config)
