"""Prints whether each feature fits, for `accel doctor`, which must not import SGLang itself."""

import json
import sys

from accel.sglang.features import FEATURES
from accel.utils import vision_ops


def main() -> None:
    vision_ops.declare_if_missing()
    from accel.sglang import hooks

    entries = [
        {
            "name": feature.name,
            "hooks": len(feature.hooks) + len(feature.setup),
            "problems": hooks.problems(feature),
            "if_dropped": feature.if_dropped,
        }
        for feature in FEATURES
        if feature.hooks or feature.setup
    ]
    sys.stdout.write(f"\n{json.dumps(entries)}\n")


if __name__ == "__main__":
    main()
