"""Resolves a source and its options to settings and their tensors, for both hosts."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accel.compression.parts import open_bundle
from accel.compression.stage import Part
from accel.compression.stages.documents import DocumentsPart
from accel.compression.stages.draft import DraftPart, is_storable
from accel.compression.stages.early_exit import ExitPart
from accel.compression.stages.eviction import EvictionPart
from accel.compression.stages.kv import KVPart
from accel.compression.stages.scan import ScanPart
from accel.config.draft import NGRAM, TIDE
from accel.config.kv import KVSettings
from accel.config.model import MethodOptions, Settings
from accel.config.schema import Location
from accel.errors import AccelError
from accel.io.bundle import Bundle, is_bundle
from accel.io.checkpoint import BUNDLE_FILES, MANIFEST, TOKENIZER_FILES, Checkpoint
from accel.io.hub import find_folder, has_file
from accel.runtime import draft_sources


def locate(
    source: Location, base: Location | None = None, **hub: Any
) -> tuple[Checkpoint, Bundle | None]:
    """The checkpoint behind a hub id, a model's folder or a bundle, and the bundle if it is one.

    `hub` has the `HubOptions`.
    """
    source = os.fspath(source)
    bundle = open_bundle(folder) if (folder := bundle_folder(source, **hub)) else None
    if bundle and not bundle.has_weights:
        return bundle.find_base(None if base is None else os.fspath(base), hub.get("token")), bundle
    if base is not None:
        raise AccelError(f"base applies to bundles without weights, and {source} is not one")
    checkpoint = Checkpoint.find(source, **hub)
    if bundle and not checkpoint.packing:
        raise AccelError(f"the bundle {source} is damaged: its config.json is not a packed model's")
    if not bundle and is_bundle(checkpoint.folder):
        bundle = open_bundle(checkpoint.folder)
        if not checkpoint.packing:
            bundle.find_base(checkpoint.folder)
    return checkpoint, bundle


def locate_draft_model(
    draft: str | None, target: Checkpoint, token: Any = None
) -> tuple[Checkpoint, Bundle | None] | None:
    """The smaller model that the option names, if any, checked against the target."""
    if not draft or not draft_sources.names_model(draft, token):
        return None
    checkpoint, bundle = locate(draft, token=token)
    draft_sources.check_tokenizers(checkpoint, target)
    draft_sources.warn_unless_smaller(checkpoint, target)
    return checkpoint, bundle


def bundle_folder(source: str, **hub: Any) -> Path | None:
    """A bundle on disk, or one without weights on the hub. Any other comes with its checkpoint."""
    folder = Path(source, hub.get("subfolder", "")).expanduser()
    if has_file(source, MANIFEST, **hub) and not has_file(source, "config.json", **hub):
        folder = find_folder(source, [*BUNDLE_FILES, *TOKENIZER_FILES], **hub)
    return folder if is_bundle(folder) else None


def resolve(options: MethodOptions, bundle: Bundle | None) -> Settings:
    """Validated options override the bundle's settings, which override the defaults."""
    kv, eviction, scan = KVPart.of(bundle), EvictionPart.of(bundle), ScanPart.of(bundle)
    stored = Settings(
        kv.settings if kv else KVSettings(),
        eviction.settings if eviction else None,
        scan.settings if scan else None,
        draft.draft if (draft := DraftPart.of(bundle)) else None,
        early_exit=exits.settings if (exits := ExitPart.of(bundle)) else None,
        documents=documents.method if (documents := DocumentsPart.of(bundle)) else None,
    )
    return stored.overridden(options)


@dataclass(frozen=True)
class Parts:
    """Settings with the tensors that they need."""

    kv: KVPart
    eviction: EvictionPart | None = None
    scan: ScanPart | None = None
    draft: DraftPart | None = None
    exits: ExitPart | None = None
    documents: DocumentsPart | None = None

    @classmethod
    def find(cls, settings: Settings, bundle: Bundle | None, checkpoint: Checkpoint) -> "Parts":
        """The checkpoint's files are read only to check a scorer or a table."""
        has_routers = settings.early_exit or settings.draft == TIDE
        method = settings.documents
        return cls(
            KVPart.find(settings.kv, bundle, checkpoint.name),
            EvictionPart.find(settings.eviction, bundle, checkpoint) if settings.eviction else None,
            ScanPart.find(settings.scan, bundle) if settings.scan else None,
            DraftPart.find(settings.draft, bundle, checkpoint) if settings.draft else None,
            ExitPart.find(settings.early_exit, bundle, checkpoint) if has_routers else None,
            DocumentsPart.find(method, bundle, checkpoint.name) if method else None,
        )

    @property
    def moves_tokens(self) -> bool:
        """Whether tokens are moved or fetched from their slots."""
        return bool(self.eviction or self.scan)

    def storable(self) -> list[Part]:
        """The parts that a bundle can store."""
        if (draft := self.draft) and not is_storable(draft.draft):
            draft = None if draft.table is None else replace(draft, draft=NGRAM)
        kv = None if self.kv.settings.is_exact else self.kv
        parts = (kv, self.eviction, self.scan, draft, self.exits, self.documents)
        return [part for part in parts if part]
