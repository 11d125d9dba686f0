"""A model's licence: the fields of its card, and its licence and notice files."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import RepoCard, snapshot_download

from accel.errors import first_line, warn
from accel.io.checkpoint import Checkpoint
from accel.io.hub import reason_of

CARD = "README.md"
_STEMS = ("licen[sc]e", "notice", "copying", "use[_-]policy", "terms")
_PREFIXES = ("", "model[_-]", "third[_-]party[_-]")
# An ending is a document's, or a name such as in LICENSE.MIT. So license_check.py is none.
# "Notice" and "terms" also begin the names of private files, so they take no free suffix.
_FILE = re.compile(
    rf"(?i:({'|'.join(_PREFIXES)})"
    r"((licen[sc]e|copying|use[_-]policy)([\w-]|\.\d)*|notices?|terms([_-]of[_-](use|service))?))"
    r"(\.[A-Z][A-Za-z]+)?(?i:\.(md|txt|rst|pdf|html))?",
    re.ASCII,
)
_NAME = re.compile(r"[\w.,+() -]{1,100}", re.ASCII)
# A host without a login before it, and then anything printable but for markup.
_LINK = re.compile(r"https?://[\w.:-]+(/[!#-;=?-\[\]-~]*)?", re.ASCII)
_ADVICE = "add it before you share the result"


class Licence(NamedTuple):
    """`fields` are a card's metadata. Unless it `is_whole`, something could not be read."""

    fields: dict[str, Any]
    files: dict[str, bytes]
    is_whole: bool = True


def is_licence_file(name: str) -> bool:
    return bool(_FILE.fullmatch(name))


def licence_of(checkpoint: Checkpoint, token: Any = None) -> Licence:
    """A failure is only a warning, since the weights may have taken hours."""
    if not checkpoint.revision:
        return _read([checkpoint.folder])
    return fetch_licence(checkpoint.name, checkpoint.revision, checkpoint.subfolder, token)


def fetch_licence(name: str, revision: str, subfolder: str = "", token: Any = None) -> Licence:
    """A subfolder's files win over the repository's."""
    starts = (_in_any_case(prefix + stem) + "*" for prefix in _PREFIXES for stem in _STEMS)
    places = dict.fromkeys(("", subfolder))
    patterns = [Path(place, own).as_posix() for own in (CARD, *starts) for place in places]
    try:
        found = snapshot_download(name, revision=revision, token=token, allow_patterns=patterns)
    except Exception as error:  # each HTTP client that the hub library uses has its own errors
        warn(f"{name}'s licence could not be fetched; {_ADVICE}: {reason_of(error)}")
        return Licence({}, {}, is_whole=False)
    return _read([Path(str(found), place) for place in places])


def _in_any_case(pattern: str) -> str:
    """A glob for a pattern of letters and classes such as `[sc]` and `[_-]`."""
    parts = re.findall(r"\[.*?\]|.", pattern)
    return "".join(f"[{x.upper().strip('[]-')}{x.strip('[]')}]" for x in parts)


def _read(folders: list[Path]) -> Licence:
    files: dict[str, bytes] = {}
    card: dict[str, Any] = {}
    is_whole = True
    for path in (x for folder in folders for x in sorted(folder.glob("*")) if x.is_file()):
        try:
            if is_licence_file(path.name):
                files[path.name] = path.read_bytes()
            elif path.name == CARD:
                card |= _metadata(path)
        except Exception as error:  # the YAML parser has errors of its own
            reason = "it is not UTF-8" if isinstance(error, UnicodeError) else first_line(error)
            warn(f"the licence in {path} could not be read; {_ADVICE}: {reason}")
            is_whole = False
    # Anything else may be a local path, or is no valid metadata.
    fields = {key: card[key] for key in ("license", "license_name") if _is_name(card.get(key))}
    link = card.get("license_link")
    if isinstance(link, str) and (link.removeprefix("./") in files or _LINK.fullmatch(link)):
        fields["license_link"] = link
    return Licence(fields, files, is_whole)


def _metadata(card: Path) -> dict[str, Any]:
    # The hub library overlooks the metadata if a space follows its opening line.
    text = "\n".join(line.rstrip() for line in card.read_text("utf-8-sig").strip().splitlines())
    return RepoCard(text).data.to_dict() if text.startswith("---\n") else {}


def _is_name(value: Any) -> bool:
    names = value if isinstance(value, list) and value else [value]
    return all(isinstance(name, str) and _NAME.fullmatch(name) for name in names)
