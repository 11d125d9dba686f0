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
    from accel.sglang import flags

    plan = Plan.inherited()
    try:
        from accel.sglang import hooks

        hooks.add_flags()
        if plan:
            hooks.install(plan)
    except Exception as error:
        # SGLang would log any other exception, and serve with half of the plugin.
        if plan or flags.is_asked():
            raise SystemExit(f"accel: error: {error}") from error
        raise
