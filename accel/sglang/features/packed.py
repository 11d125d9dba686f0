"""Packed checkpoints."""

from accel.sglang.features.base import AFTER, AROUND, REPLACE, Feature, Hook
from accel.sglang.features.targets import CPU_PADDING, UNQUANTIZED, UPDATER

# The scheduler's requests that write weights, and their replies.
_UPDATES = {
    "update_weights_from_disk": "UpdateWeightFromDiskReqOutput",
    "update_weights_from_distributed": "UpdateWeightsFromDistributedReqOutput",
    "update_weights_from_tensor": "UpdateWeightsFromTensorReqOutput",
    "update_weights_from_ipc": "UpdateWeightsFromIPCReqOutput",
    "begin_weight_update": "BeginWeightUpdateReqOutput",
}


def _refusal(update: str, reply: str) -> Hook:
    return Hook(f"{UPDATER}.{update}", REPLACE, "packed_layers:refuse_update", lambda plan: reply)


FEATURES = (
    Feature(
        "packed checkpoints",
        lambda plan: plan.is_packed,
        (
            Hook(CPU_PADDING, REPLACE, "packed_layers:unpadded"),
            *(
                Hook(
                    f"{UNQUANTIZED}{kind}Method.create_weights",
                    AROUND,
                    "packed_layers:Loading.create_nothing",
                )
                for kind in ("Linear", "Embedding")
            ),
            Hook(
                "model_loader.loader:DefaultModelLoader._get_all_weights",
                AFTER,
                "packed_layers:Loading.read",
            ),
            *(_refusal(*names) for names in _UPDATES.items()),
        ),
    ),
)
