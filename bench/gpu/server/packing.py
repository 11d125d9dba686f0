"""Packs SGLang and the wheels that it needs into a small folder, and unpacks them without pip.

It uses the standard library alone, since the pack holds packages that accel itself imports.
"""

import hashlib
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[3]
WHEELS = Path(__file__).with_name("wheels.txt")
MAX_BYTES = 45_000_000
OWN_PYTHON = "{}.{}".format(*sys.version_info)
# pip matches each of these exactly.
PLATFORMS = ["manylinux1", "manylinux2010", "manylinux2014"]
PLATFORMS += [f"manylinux_2_{minor}" for minor in range(17, 40)]
LEFT_OUT = ("sglang/multimodal_gen/", "sglang/test/")


class PackError(Exception):
    pass


def folder_for(python: str = OWN_PYTHON) -> Path:
    """Wheels are built for one version of Python."""
    return Path(os.environ.get("ACCEL_PACK") or ROOT / ".gpu-check") / f"python{python}"


def is_current(folder: Path) -> bool:
    listed = folder / WHEELS.name
    return listed.exists() and listed.read_bytes() == WHEELS.read_bytes()


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def pack(python: str) -> Path:
    """Fetches from pip's own index, unless the folder is up to date."""
    if is_current(folder := folder_for(python)):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch, "pack")
        _download(python, staged)
        (wheel,) = staged.glob("sglang-*.whl")
        _repack(wheel, staged / "sglang.tar.xz")
        wheel.unlink()
        shutil.copy(WHEELS, staged)
        if (size := size_of(staged)) > MAX_BYTES:
            raise PackError(f"the pack has {size:,} bytes, and may have {MAX_BYTES:,}")
        shutil.rmtree(folder, ignore_errors=True)
        staged.rename(folder)
    return folder


def unpacked(folder: Path) -> Path:
    """A folder for `PYTHONPATH`. It is in the user's cache, so that the pack stays small."""
    archives = sorted(path for path in folder.iterdir() if path.suffix in (".whl", ".xz"))
    digest = hashlib.sha256()
    for path in archives:
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "accel/gpu-check")
    if (site := cache / digest.hexdigest()[:16]).exists():
        return site
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        staged = Path(scratch, "site")
        for path in archives:
            _extract(path, staged)
        staged.rename(site)
    return site


def _download(python: str, folder: Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    command += ["--no-deps", "--only-binary=:all:", f"--python-version={python}"]
    command += [f"--platform={name}_x86_64" for name in PLATFORMS]
    command += [f"--dest={folder}", f"--requirement={WHEELS}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise PackError(f"pip could not fetch SGLang and its wheels: {reason}")


def _repack(wheel: Path, archive: Path) -> None:
    """Leaves out the Rust extensions, which have Python forms, and what no text server imports."""
    with zipfile.ZipFile(wheel) as source, tarfile.open(archive, "w:xz") as target:
        for name in sorted(source.namelist()):
            if not (name.startswith(LEFT_OUT) or name.endswith((".so", "/"))):
                entry, data = tarfile.TarInfo(name), source.read(name)
                entry.size = len(data)
                target.addfile(entry, io.BytesIO(data))


def _extract(path: Path, site: Path) -> None:
    try:
        if path.suffix == ".whl":
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(site)
        else:
            with tarfile.open(path) as archive:
                archive.extractall(site, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, EOFError) as error:
        raise PackError(f"{path} is damaged: remove its folder, and pack again") from error
