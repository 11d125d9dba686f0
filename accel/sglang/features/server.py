"""What every server with the plugin has."""

from accel.sglang.features.base import AROUND, Feature, Hook
from accel.sglang.features.targets import ADDER

FEATURES = (
    Feature(
        "checking requests",
        lambda plan: True,
        (Hook(f"{ADDER}.add_one_req", AROUND, "validation:batch_alike"),),
    ),
    Feature(
        "ranks that meet in a file",
        lambda plan: plan.rendezvous,
        (
            Hook(
                "distributed.bootstrap:_resolve_dist_init_method",
                AROUND,
                ".utils.loopback:meet_in_file",
                lambda plan: plan.rendezvous,
            ),
        ),
    ),
)
