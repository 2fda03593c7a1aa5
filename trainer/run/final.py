"""Rewrites `final/` around whatever the user has put there. A manifest tells the run's files from theirs."""

import uuid
from fnmatch import fnmatch
from pathlib import Path

from safetensors import SafetensorError, safe_open

from trainer.checkpoint.card import CARD
from trainer.checkpoint.fingerprint import PROBE_BYTES, PROBES, files_digest
from trainer.checkpoint.format import compute_checksum
from trainer.console import say
from trainer.files import files_in

Manifest = dict[str, list[str]]  # for each file, the digests that the run may have left under its name

# What a run that kept no manifest can have written.
UNLISTED = (
    *(CARD, "config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja", "adapter_config.json"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
)


def manifest_of(folder: Path) -> Manifest:
    return {name: [compute_checksum(path)] for name, path in files_in(folder).items()}


def guessed_manifest(final: Path, finished_at: float) -> Manifest:
    """For a run that kept none: the files of an export that have not changed since the run finished."""
    paths = [*final.glob("*"), *final.glob("adapter/*")]
    return {
        path.relative_to(final).as_posix(): [files_digest([path])]
        for path in paths
        if any(fnmatch(path.name, pattern) for pattern in UNLISTED) and path.stat().st_mtime <= finished_at
    }


def upgrade_manifest(final: Path, manifest: Manifest, finished_at: float) -> Manifest:
    """Replaces sampled digests by checksums. A sample can miss an edit, so a large file must also be old enough."""
    upgraded = dict(manifest)
    for name, digests in manifest.items():
        path = final / name
        is_unedited = path.is_file() and (
            path.stat().st_size <= PROBES * PROBE_BYTES or path.stat().st_mtime <= finished_at
        )
        if is_unedited and files_digest([path]) in digests:
            upgraded[name] = [compute_checksum(path)]
    return upgraded


def either(old: Manifest, new: Manifest) -> Manifest:
    """While files are being replaced, both versions are the run's."""
    return {name: old.get(name, []) + new.get(name, []) for name in old | new}


def is_whole(final: Path, manifest: Manifest) -> bool:
    if not all((final / name).is_file() for name in manifest if name != CARD):
        return False
    try:
        for path in final.glob("*.safetensors"):
            if path.name in manifest:
                safe_open(path, "pt")
    except SafetensorError:
        return False
    return any(final.glob("*.safetensors"))


def make_room(final: Path, partial: Path, old: Manifest, new: Manifest) -> None:
    """Afterwards, moving the files of `partial` into `final` loses nothing of the user's."""
    for name in old | new:
        path = final / name
        if not path.is_file():
            continue
        if compute_checksum(path) in old.get(name, []) + new.get(name, []):
            if name not in new:
                path.unlink()
        elif name in new and (name == CARD or new[name] == old.get(name)) and path.suffix != ".safetensors":
            (partial / name).unlink()
            say(f"{path} has your changes, so it stays as it is.")
        else:
            moved = path.rename(path.with_name(f"{path.name}.yours-{uuid.uuid4().hex[:4]}"))
            say(f"{path} is not as this run wrote it, so it is kept as {moved.name}.")
