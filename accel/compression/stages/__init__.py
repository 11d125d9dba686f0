"""The stages of `compress`, in the order in which they run. A new one is added to both lists."""

from accel.compression.stage import Part, Stage
from accel.compression.stages import documents, draft, early_exit, eviction, kv, scan, weights
from accel.config.data import DataOptions
from accel.config.model import DeviceOptions, HubOptions

STAGES: list[type[Stage]] = [
    kv.KVStage,
    eviction.EvictionStage,
    scan.ScanStage,
    draft.DraftStage,
    early_exit.ExitStage,
    documents.DocumentsStage,
    weights.WeightsStage,
]


class CompressOptions(
    kv.StageOptions,
    eviction.StageOptions,
    scan.StageOptions,
    draft.StageOptions,
    early_exit.StageOptions,
    documents.StageOptions,
    weights.StageOptions,
    DataOptions,
    DeviceOptions,
    HubOptions,
):
    """The options of `accel.compress`."""


def part_types() -> list[type[Part]]:
    return [stage.part for stage in STAGES]
