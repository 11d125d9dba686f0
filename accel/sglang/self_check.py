"""Applies every hook, for `accel doctor`. It changes SGLang, so it gets a process of its own."""

from accel.errors import AccelError
from accel.options import LOOKUP, KVSettings
from accel.sglang.plan import Plan
from accel.utils import vision_ops


def main() -> None:
    vision_ops.declare_if_missing()
    from accel.sglang import hooks, support

    try:
        support.check_version()
        hooks.add_flags()
        hooks.install(Plan(True, "unused", KVSettings(), draft=LOOKUP))
    except AccelError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
