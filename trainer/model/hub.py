"""Locates a model's files, in a local directory or in a Hugging Face Hub repository."""

import os
import re
from pathlib import Path

from transformers.utils import cached_file

_REPOSITORY_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def is_hub_name(name: str | None) -> bool:
    """Whether `name` has the form `organization/model` and is not a local path."""
    return bool(name and _REPOSITORY_ID.fullmatch(name) and not os.path.exists(name))


def find_model_file(name: str | None, revision: str | None, filename: str) -> Path | None:
    """Returns the local path of an optional file, which is downloaded if `name` is on the Hub."""
    if not name:
        return None
    if not is_hub_name(name):
        path = Path(name, filename).expanduser()
        return path if os.path.isfile(path) else None
    try:
        return Path(cached_file(name, filename, revision=revision))
    except OSError:  # If the repository itself is inaccessible, loading config.json reports the cause.
        return None
