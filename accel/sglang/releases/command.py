"""Compares accel's hooks and imports with a release of SGLang, without installing or running it."""

import argparse
import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from accel.errors import AccelError, explained
from accel.sglang import TESTED_VERSION
from accel.sglang.features import FEATURES
from accel.sglang.releases import compare
from accel.sglang.releases.source import Source
from accel.sglang.versions import installed_version


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/compare-sglang", description=__doc__)
    parser.add_argument(
        "release", nargs="?", help="a wheel, or a version for pip (default: the installed one)"
    )
    parser.add_argument(
        "--record", action="store_true", help=f"store the signatures of SGLang {TESTED_VERSION}"
    )
    given = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            version, source = _open(given.release, Path(folder))
            sys.exit(_record(version, source) if given.record else _report(version, source))
    except AccelError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


def _open(release: str | None, folder: Path) -> tuple[str, Source]:
    if release is None:
        source = Source.installed("sglang")
        return installed_version(), source
    wheel = Path(release) if release.endswith(".whl") else _download(release, folder)
    with explained(f"cannot read {wheel}", OSError, zipfile.BadZipFile):
        root = zipfile.Path(wheel)
    described = [entry.name for entry in root.iterdir() if entry.name.endswith(".dist-info")]
    if not described or not (root / "sglang/srt/").exists():
        raise AccelError(f"{wheel} is not a wheel of SGLang")
    return described[0].removesuffix(".dist-info").partition("-")[2], Source(root, "sglang")


def _download(version: str, folder: Path) -> Path:
    """A source archive is refused, since pip would run its code."""
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    command = [sys.executable, "-m", "pip", "download", *options, f"sglang=={version}"]
    if subprocess.run(command, capture_output=True).returncode:
        raise AccelError(f"pip cannot download a wheel of sglang=={version}")
    return next(folder.glob("*.whl"))


def _report(version: str, source: Source) -> int:
    lines, refused = [f"SGLang {version}, against {TESTED_VERSION}"], 0
    for feature in FEATURES:
        problems = compare.problems_of(feature, source)
        state = "ok" if not problems else "dropped" if feature.if_dropped else "REFUSED"
        lines += [f"{state:8} {feature.name}", *(f"{'':11}{problem}" for problem in problems)]
        refused += state == "REFUSED"
    if new := compare.record_of(FEATURES, source).keys() - compare.recorded().keys():
        lines.append(f"Names that are not recorded, and only had to exist: {len(new)}")
    sys.stdout.write("\n".join(lines) + "\n")
    return int(refused > 0)


def _record(version: str, source: Source) -> int:
    if version != TESTED_VERSION:
        raise AccelError(f"--record needs SGLang {TESTED_VERSION}, not {version}")
    compare.RECORD.write_text(json.dumps(compare.record_of(FEATURES, source), indent=0) + "\n")
    return 0


if __name__ == "__main__":
    main()
