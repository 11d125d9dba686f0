"""The bytes that a loaded model's weights take."""

from typing import Any

from bench.core.candidates import Candidate
from bench.core.results import Row


def weight_sizes(model: Any, candidate: Candidate) -> Row:
    """All the bytes held, and those of the layers' matrices as bits for each dense weight."""
    anatomy, row = candidate.checkpoint.anatomy, {"weight_bytes": model.get_memory_footprint()}
    tables = (anatomy.head, anatomy.embedding)
    counts = {name: m * n for name, (m, n) in anatomy.matrices.items() if name not in tables}
    for name, layout in anatomy.experts.items():
        counts[name] = layout.experts * sum(m * n for m, n in layout.shapes.values())
    held: dict[int, int] = {}
    for module in map(model.get_submodule, counts):
        matrices = [x for name, x in module.named_parameters() if not name.endswith("bias")]
        # Siblings may share a factor.
        held |= {x.data_ptr(): x.nbytes for x in (*matrices, *module.buffers())}
    row["layer_bits"] = 8 * sum(held.values()) / sum(counts.values())
    if (packing := candidate.source.packing) and packing.weights and model.device.type == "cpu":
        row["activation_bits"] = packing.chosen_activation_bits
    return row
