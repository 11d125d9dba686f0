"""Refuses settings that a model cannot run with, before its weights are loaded."""

from accel.config.documents import COMEM
from accel.config.draft import TIDE
from accel.config.model import Settings
from accel.errors import AccelError
from accel.probe.model_spec import ModelSpec
from accel.runtime import kv_specs, scanning


def check_settings(settings: Settings, spec: ModelSpec) -> None:
    kv_specs.warn_if_poor(settings.kv)
    if settings.eviction:
        spec.full_attention("evict")
    if settings.scan and settings.eviction:
        raise AccelError("scan and evict do not go together; turn one off with 'none'")
    if settings.scan:
        scanning.check(settings.scan, spec)
    if settings.early_exit and settings.draft == TIDE:
        raise AccelError(
            "draft='tide' verifies at full depth, so it does not go with early_exit; a bundle may "
            "hold either, so turn one off with 'none'"
        )
    if (settings.early_exit or settings.draft == TIDE) and (settings.eviction or settings.scan):
        own = "early_exit" if settings.early_exit else "draft"
        other = "scan" if settings.scan else "evict"
        raise AccelError(f"tide does not go with {other}; set {own} or {other} to 'none'")


def check_documents(settings: Settings) -> None:
    """For a host that will certainly use the adapters. A loaded model need not."""
    other = "scan" if settings.scan and settings.documents == COMEM else settings.bypasses_adapters
    if settings.documents and (other := "evict" if settings.eviction else other):
        raise AccelError(
            f"documents={settings.documents!r} does not go with {other}; turn one off with 'none'"
        )
