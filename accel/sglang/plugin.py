"""The two entry points. SGLang calls them in every process, the first during its own import."""

import os

from accel.sglang import NAME
from accel.sglang.plan import Plan


def activate() -> str | None:
    """The portable CPU platform, if it is asked for."""
    from accel.utils import vision_ops

    vision_ops.declare_if_missing()
    plan = Plan.inherited()
    if os.environ.get("SGLANG_PLATFORM") == NAME or (plan and plan.is_cpu):
        return "accel.sglang.cpu.platform:PortableCPU"
    return None


def register() -> None:
    """Add our flags. The other hooks are installed only if the launcher has made a plan."""
    from accel.sglang import flags, hooks, support

    plan = Plan.inherited()
    is_asked = plan or flags.is_asked()
    try:
        if is_asked:
            support.check_version()
        # Imported after the version check, since the import may fail on another version.
        from accel.sglang import arguments

        hooks.add_flags(arguments.resolve, arguments.confirm)
        if plan:
            hooks.install(plan)
    except Exception as error:
        # SGLang would log any other exception, and serve with half of the plugin.
        if is_asked:
            raise SystemExit(f"accel: error: {error}") from error
        raise
