"""JSON and JSON Lines, told apart by their content, since each is often named as the other."""

import json
import re
from typing import IO, Any

from trainer.data.read.options import Rows, TextFile
from trainer.data.read.records import MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, BadRecord, parse_json, quote
from trainer.errors import UserError

_CHUNK = 1 << 16
_SCALAR_FIELD = r'"[^"]*"\s*:\s*(?:"(?:[^"\\]|\\.)*"|[\w.+-]+)\s*'
_WRAPPER = re.compile(rf'\s*\{{\s*(?:{_SCALAR_FIELD},\s*)*"(?:instances|data)"\s*:\s*\[(?=\s*[{{\]])')
_WRAPPER_END = re.compile(rf"\s*(?:,\s*{_SCALAR_FIELD})*[\s,]*\}}\s*")
_BLANK = re.compile(r"\s*")
_NOT_GAP = re.compile(r"[^\s,]")
_OBJECT_A_LINE = re.compile(r"\s*.*\}[ \t]*\n\s*\{")
_MESSAGES_ON_A_LINE = re.compile(r'\s*\[ *\{ *"(role|from|content|value)"')


def read_json(file: TextFile) -> Rows:
    for line, value in _read_values(file):
        yield line, {"messages": value} if _is_conversation(value) else value


def _is_conversation(value: Any) -> bool:
    """A bare list of messages, as against a list of records that happen to have a role or a sender."""
    if not (isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value)):
        return False
    speakers = {str(turn.get("role", turn.get("from"))).strip().lower() for turn in value}
    return "label" not in value[0] and not speakers.isdisjoint(("user", "human", "assistant", "gpt"))


def _read_values(file: TextFile) -> Rows:
    head = file.head
    if _MESSAGES_ON_A_LINE.match(head) and _is_conversation(next(_read_lines(file))[1]):
        yield from _read_lines(file)
        return
    with file.open() as stream:
        if opening := re.match(r"\s*\[", head):
            yield from _read_sequence(stream, file.path, opening.end(), _BLANK)
        elif (opening := _WRAPPER.match(head)) and not _OBJECT_A_LINE.match(head):
            yield from _read_sequence(stream, file.path, opening.end(), _WRAPPER_END)
        elif re.match(r"\s*\{\s*\n", head):
            yield from _read_sequence(stream, file.path, 0, None)
        else:
            yield from _read_lines(file)


def _read_lines(file: TextFile) -> Rows:
    for number, line in file.filled_lines():
        try:
            yield number, parse_json(line.removesuffix(","), "the line")
        except BadRecord as error:
            yield number, error


def _read_sequence(stream: IO[str], path: str, start: int, ending: re.Pattern[str] | None) -> Rows:
    """The values from character `start` on, up to a closing bracket and `ending`, or else to the file's end."""
    decode = json.JSONDecoder().raw_decode
    line = 1 + stream.read(start).count("\n")
    text = ""
    at = 0
    while True:
        found = _NOT_GAP.search(text, at)
        begin = found.start() if found else len(text)
        line += text.count("\n", at, begin)
        at = begin
        if ending and text.startswith("]", at):
            if not ending.fullmatch(text[at + 1 :] + stream.read(_CHUNK)):
                raise UserError(f"{path}:{line}: more follows the list of records. Keep one list, or a record a line.")
            return
        try:
            value, end = decode(text, at)
        except RecursionError:
            raise UserError(f"{path}:{line}: {TOO_DEEP}") from None
        except ValueError as error:
            pending = len(text) - at
            if pending <= MAX_CHARACTERS and (more := stream.read(max(pending, _CHUNK))):
                text = text[at:] + more
                at = 0
                continue
            if not pending and not ending:
                return
            raise _invalid(error, text, at, path, line) from None
        yield line, value
        line += text.count("\n", at, end)
        at = end


def _invalid(error: ValueError, text: str, at: int, path: str, line: int) -> UserError:
    """For the value that starts at `at`, on `line`, and did not decode."""
    stop = getattr(error, "pos", at)
    reason = getattr(error, "msg", str(error))
    if len(text) - at > MAX_CHARACTERS and (stop > len(text) - 10 or reason.startswith("Unterminated")):
        return UserError(f"{path}:{line}: {TOO_LARGE}")
    line += text.count("\n", at, stop)
    reason = f"{reason} near {quote(text[stop : stop + 30])}" if stop < len(text) else "the file ends early"
    return UserError(f"{path}:{line}: not valid JSON ({reason}). Correct it.")
