"""Resolves a server's options for documents, in the launcher."""

from dataclasses import replace

from accel.config.documents import ATTUNER, COMEM, SEPARATOR
from accel.config.model import Settings
from accel.config.serve import ServeOptions
from accel.errors import AccelError
from accel.io.document_folder import DocumentFolder
from accel.probe.anatomy import Anatomy
from accel.probe.configs import fixed_rope_length
from accel.runtime.checks import check_documents
from accel.runtime.documents import check_joinable, warn_untrained
from accel.sglang.plan import DocumentPlan


def documents_for(
    options: ServeOptions, methods: Settings, anatomy: Anatomy | None
) -> tuple[Settings, DocumentPlan | None]:
    """The settings keep `documents` only if the server will use those adapters."""
    if options.get("documents") == COMEM:
        raise AccelError("comem does not run in a server; use accel.DocumentMemory")
    if not (folder := options.get("document_dir")):
        if options.get("documents") and methods.documents:
            raise AccelError("attuner needs a folder for documents, as in --document-dir DIR")
        return replace(methods, documents=None), None
    if not anatomy or fixed_rope_length(anatomy.config):
        raise AccelError("--document-dir needs a model of transformers, with a fixed RoPE scaling")
    check_joinable(anatomy, bool(methods.eviction))
    if methods.documents == COMEM:
        methods = replace(methods, documents=None)
    check_documents(methods)
    if not methods.documents:
        warn_untrained(ATTUNER)
    gb, separator = options.get("document_gb"), options.get("document_separator") or SEPARATOR
    return methods, DocumentPlan(str(DocumentFolder(folder, gb).path), gb, separator)
