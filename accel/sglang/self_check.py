"""Applies every hook, for `accel doctor`. It patches SGLang, so it runs in a subprocess."""

from accel.config.draft import LOOKUP
from accel.config.model import Settings
from accel.errors import AccelError
from accel.sglang.plan import Plan
from accel.utils import vision_ops


def main() -> None:
    vision_ops.declare_if_missing()
    from accel.sglang import arguments, hooks, support

    try:
        support.check_version()
        hooks.add_flags(arguments.resolve, arguments.confirm)
        hooks.install(Plan(True, "unused", Settings(draft=LOOKUP)))
    except AccelError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
