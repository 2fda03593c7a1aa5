"""How records name their pictures, and where in a conversation those stand."""

import re
from collections.abc import Iterator
from typing import Any

from trainer.data.read.records import BadRecord, quote, structured

# Stands for a picture in a message's content. Records cannot contain it, as it is not valid Unicode.
PICTURE = "\ud802"
IGNORE = "give --data.columns '{images: \"\"}'"
_MARK = "<image>"
_PLACES = re.compile(f"{PICTURE}|{_MARK}")
_PART_TYPES = ("image", "image_url", "input_image")
_NAMING_KEYS = ("bytes", "image", "image_url", "url", "path", "value")


def is_picture_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _PART_TYPES


def named_by(value: Any) -> Any:
    """The path, address, bytes or image in a part of a message or a data set's cell. None if it names none."""
    while isinstance(value, dict):
        value = next((value[key] for key in _NAMING_KEYS if value.get(key) is not None), None)
    return None if isinstance(value, str) and value in ("", _MARK) else value


def listed_pictures(cell: Any) -> list[Any]:
    """Those of an `images` column, which may also hold just one."""
    if isinstance(cell, str):
        cell = cell.strip()
        cell = structured(cell, "the list of images") if cell.startswith(("[", "{")) else cell or None
    if cell is None or (isinstance(cell, float) and cell != cell):  # pandas writes a missing value as NaN
        return []
    listed = [named_by(entry) for entry in (cell if isinstance(cell, list | tuple) else [cell])]
    if any(entry is None for entry in listed):
        raise BadRecord(f"the images are {quote(cell)}, where one has no path and no bytes. Fill it in.")
    return listed


def place_pictures(messages: list[dict[str, Any]], of_parts: list[Any], listed: list[Any], marks: bool) -> list[Any]:
    """Leaves a PICTURE in the messages for each picture, and returns the pictures in that order.

    Args:
        of_parts: What each image part names. One that names nothing takes the next of `listed`.
        marks: Whether `<image>` in a prompt does so too. If nothing says where they go, they open the first question.
    """
    prompts = [message for message in messages if message["role"] != "assistant"]
    parts = iter(of_parts)
    places = []
    for message in prompts:
        found = [place for place in _PLACES.findall(message["content"]) if marks or place == PICTURE]
        places += [next(parts) if place == PICTURE else None for place in found]
        if marks and found:
            message["content"] = message["content"].replace(_MARK, PICTURE)
    question = next((message for message in prompts if message["role"] == "user"), None)
    if question and not places:
        question["content"] = PICTURE * len(listed) + question["content"]
        return listed
    wanted = sum(place is None for place in places)
    if wanted != len(listed):
        cure = "Give one for each." if listed else f"Add an images column; if {_MARK} is only text, {IGNORE}."
        raise BadRecord(
            f"the {_MARK} marks and empty image parts number {wanted}, and the pictures {len(listed)}. {cure}"
        )
    remaining = iter(listed)
    return [next(remaining) if place is None else place for place in places]


def as_parts(content: str) -> Iterator[dict[str, str]]:
    """A message's content as chat templates read one with pictures."""
    for number, text in enumerate(content.split(PICTURE)):
        if number:
            yield {"type": "image"}
        if text or not content:
            yield {"type": "text", "text": text}
