"""Writing that a kill or a full disk cannot leave half done."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from trainer.errors import UserError

LEFTOVERS = ".*.packtune-partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{path} was not written: {getattr(error, 'strerror', None) or error}. What was saved earlier is intact. "
            "Free some disk space, or check that the folder can be written, and run the same command again."
        ) from error


def aside(path: Path, token: str = "") -> Path:
    """A hidden name beside `path`, for what is not whole yet, or no longer."""
    return path.with_name(LEFTOVERS.replace("*", f"{path.name}.{token or uuid.uuid4().hex[:8]}"))


def remove_partial_outputs(path: Path) -> None:
    """Removes what a killed process left of `path`. Call it while holding the lock."""
    pattern = LEFTOVERS.replace("*", f"{glob.escape(path.name)}.????????")
    for partial_path in [*path.parent.glob(pattern), *path.glob(LEFTOVERS)]:
        discard(partial_path)


def flush(*paths: Path) -> None:
    for path in paths:
        if os.name == "posix" or path.is_file():  # Windows cannot open a folder
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def files_in(folder: Path) -> dict[str, Path]:
    """At any depth, by their relative names."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def publish(partial: Path, path: Path) -> None:
    """Gives a finished file or folder its name, once it is on disk.

    A folder that exists stays, with its other files: it may be a mount point, a link or the working directory.
    """
    for weights in partial.rglob("*.safetensors"):  # their library leaves them readable by their owner alone
        with suppress(PermissionError):
            weights.chmod(partial.stat().st_mode & 0o666)
    flush(*partial.rglob("*"), partial)
    if partial.is_dir() and path.is_dir():
        for name, file in files_in(partial).items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            file.replace(path / name)
        flush(path)
    else:
        partial.replace(path)
        flush(path.parent)


def discard(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Where to write the file or folder that is to become `path`."""
    partial = aside(path / "files" if path.is_dir() else path)
    with writing(path):
        try:
            yield partial
            publish(partial, path)
        finally:
            discard(partial)


def write_text(path: Path, text: str) -> None:
    with staged(path) as partial:
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
