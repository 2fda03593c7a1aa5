"""Hashes of the things, beside the data and the settings, that decide what is prepared."""

import datetime
import hashlib
import inspect
from importlib.metadata import version
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from trainer.data.render.encoder import overrides, rust_backend
from trainer.data.schema import Schema
from trainer.data.store.cache import digest_of


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """A hash of all that decides its tokens, or None where Python code has a say."""
    backend = rust_backend(tokenizer)
    if backend is None or overrides(tokenizer, "apply_chat_template"):
        return None
    try:
        rules = backend.to_str()
    except Exception:  # `tokenizers` raises a bare Exception for steps written in Python.
        return None
    settings = (tokenizer.special_tokens_map, tokenizer.split_special_tokens, tokenizer.model_input_names)
    return digest_of(hashlib.sha256(rules.encode()).hexdigest(), settings, tokenizer.chat_template)


def schema_fingerprint(schema: Schema) -> str | None:
    """A hash of its code and state, or None for a user's own, whose code may depend on anything."""
    classes = type(schema).__mro__[:-1]
    plain_state = all(isinstance(value, str | int | float | None) for value in vars(schema).values())
    if not plain_state or not all(cls.__module__.startswith("trainer.") for cls in classes):
        return None
    return digest_of(type(schema).__name__, vars(schema), _hash_files([Path(inspect.getfile(cls)) for cls in classes]))


def code_fingerprint() -> str:
    data = Path(__file__).parent.parent
    own = _hash_files([*sorted(data.rglob("*.py")), data.parent / "batch.py"])
    return digest_of(own, version("tokenizers"), version("transformers"))


def template_date(tokenizer: PreTrainedTokenizerBase) -> datetime.date | None:
    return datetime.date.today() if "strftime_now" in str(tokenizer.chat_template) else None


def _hash_files(paths: list[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
