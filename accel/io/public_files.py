"""Copies a model's small files for a folder that may be published, without their local paths."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accel.io.json_files import read_json, write_json

# The fields in which transformers has recorded where a model or a tokenizer's file was.
_PLACE = re.compile(r"_?name_or_path|\w+_file|cache_dir")


def copy(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(exist_ok=True)
        fields = read_json(source / name) if name.endswith("_config.json") else {}
        if (public := without_places(fields)) != fields:
            write_json(target / name, public)
        else:
            shutil.copyfile(source / name, target / name)


def without_places(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_places(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if not (_PLACE.fullmatch(key) and isinstance(value, str))
    }
