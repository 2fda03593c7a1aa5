"""`metrics.jsonl`: one line of strict JSON for each step and each evaluation."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainer.files import staged, writing


def plain(value: Any, to_text: Callable[[Any], str] = str) -> Any:
    """What JSON can hold of a value. NaN and infinity become null, and `to_text` converts types that JSON lacks."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): plain(item, to_text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, to_text) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else to_text(value)


def append(path: Path, metrics: dict[str, Any]) -> None:
    with writing(path), open(path, "a") as file:
        file.write(json.dumps(metrics) + "\n")


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in _lines(path) if _step_of(line) is not None]


def rewind(path: Path, step: int) -> None:
    """Drops the lines of steps that are about to run again. A line without a step is someone else's, and stays."""
    done = range(step + 1 if step else 0)  # a run that starts over scores its starting model again
    kept = [line for line in _lines(path) if _step_of(line) is None or _step_of(line) in done]
    with staged(path) as partial:
        partial.write_bytes(b"".join(line.rstrip(b"\n") + b"\n" for line in kept))


def _lines(path: Path) -> list[bytes]:
    """Without a last one that a kill cut short."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [line for line in lines if line.endswith((b"\n", b"}")) or not line.startswith(b"{")]


def _step_of(line: bytes) -> int | None:
    try:
        step = json.loads(line)["step"]
    except (ValueError, TypeError, KeyError):
        return None
    return step if isinstance(step, int) else None
