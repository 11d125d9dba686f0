"""Which release of SGLang is installed."""

from importlib import metadata

from accel.sglang import TESTED_VERSION


def installed_version() -> str:
    return metadata.version("sglang").partition("+")[0]


def is_untested() -> bool:
    return installed_version() != TESTED_VERSION
