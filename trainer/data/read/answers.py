"""Records of a prompt and its answer, however they are written."""

import re
from collections.abc import Iterable
from typing import Any

from trainer.data.read.columns import Cells, Columns
from trainer.data.read.items import Completion, Item, Spans, Text
from trainer.data.read.messages import Chat
from trainer.data.read.records import BadRecord, Unwanted, as_flag, as_text, quote, structured

_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_NAMES_ROLE = re.compile(r"""["'](role|from)["']\s*:""")
_MEDIA_MARK = re.compile(r"<(video|audio)>")


def read_text(cells: Cells, columns: Columns) -> list[Item]:
    text = as_text(cells["text"], "the text")
    if not text.strip():
        raise Unwanted("the text is empty")
    return [Text(text)]


def read_spans(cells: Cells, columns: Columns) -> list[Item]:
    segments = structured(cells["segments"], "the list of segments")
    spans = []
    for segment in segments if isinstance(segments, list) and segments else [segments]:
        trained = as_flag(segment.get("label")) if isinstance(segment, dict) else None
        if trained is None or "text" not in segment:
            raise BadRecord(f"the segment {quote(segment)} needs a text, and a label of true or false.")
        spans.append((as_text(segment["text"], "a segment's text"), trained))
    return [Spans(spans)]


def read_answer(cells: Cells, columns: Columns) -> list[Item]:
    answer = cells.get("answer")
    return [answered(cells, answer, columns, _answers_with_turns(cells, answer, columns))]


def is_turns(value: Any) -> bool:
    """Whether a cell holds messages, possibly written out as text."""
    if isinstance(value, str):
        return bool(_OPENS_MESSAGES.match(value) and _NAMES_ROLE.search(value))
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict)
    return isinstance(value, dict) and bool(value)


def answered(cells: Cells, answer: Any, columns: Columns, as_turns: bool) -> Chat | Completion:
    """The record's prompt, however it is given, followed by `answer`, which is messages or else text."""
    prompt = _prompt(cells)
    if as_turns and _repeats_prompt(cells, answer):
        return conversation(cells, answer)
    if "messages" in cells or is_turns(prompt):
        chat = _prompt_messages(cells)
        has_answer = chat.messages and chat.messages[-1]["role"] == "assistant"
        if columns.format.needs[0] == "messages" and (answer is None or has_answer):
            return chat
        chat.start = len(chat.messages)
    elif columns.name("question") == "src" and isinstance(prompt, list):
        if not isinstance(answer, list) or len(answer) != len(prompt):
            raise BadRecord("src and tgt differ in their number of turns. Give one answer for each question.")
        chat = _opening(cells)
        _add_exchanges(chat, zip(prompt, answer, strict=True))
        return chat
    else:
        question = _question(cells)
        if not question:
            raise BadRecord("the prompt is empty. Fill it in, or remove the record.")
        if columns.verbatim and not as_turns:
            return completion(question, answer)
        chat = _opening(cells)
        chat.say("user", question)
        _check_media(cells, chat)
    if as_turns:
        chat.extend(answer)
    else:
        chat.say("assistant", as_text(answer, "the answer"))
    return chat


def completion(prompt: str, answer: Any) -> Completion:
    text = as_text(answer, "the answer")
    if not text.strip():
        raise BadRecord("the answer is empty. Fill it in, or remove the record.")
    return Completion(prompt, text)


def conversation(cells: Cells, turns: Any) -> Chat:
    if isinstance(turns, dict) and "messages" in turns:  # OpenAI's and LMFlow's preferences nest a whole record.
        cells = cells | turns
        turns = turns["messages"]
    chat = _opening(cells)
    chat.extend(turns)
    _check_media(cells, chat)
    return chat


def _prompt(cells: Cells) -> Any:
    return cells.get("messages", cells.get("question", cells.get("input")))


def _question(cells: Cells) -> str:
    parts = [as_text(cells[role], f"the {role}") for role in ("context", "question", "input") if role in cells]
    return "\n\n".join(part for part in parts if part.strip())


def _prompt_messages(cells: Cells) -> Chat:
    prompt = _prompt(cells)
    for role in ("context", "input"):
        if cells.get(role) and cells[role] is not prompt:
            raise BadRecord(
                f"the prompt is a list of messages, which has no place for the {role}. "
                f"Put it into a message, or leave it out with --data.columns '{{{role}: \"\"}}'."
            )
    return conversation(cells, prompt)


def _answers_with_turns(cells: Cells, answer: Any, columns: Columns) -> bool:
    """Text that only looks like messages is an answer like any other: the task may be to write such JSON."""
    if not is_turns(answer):
        return False
    if not isinstance(answer, str):
        return True
    if isinstance(_prompt(cells), str) and is_turns(_prompt(cells)):  # a table has turned both into text
        return True
    try:
        chat = conversation({}, answer)
    except BadRecord:
        return False
    is_reply = columns.in_table and chat.messages[0]["role"] == "assistant"
    return is_reply or _has_prompt(cells, chat, exactly=True)


def _repeats_prompt(cells: Cells, answer: Any) -> bool:
    """Whether an answer's column holds the conversation from its start, so that the prompt's only repeats it."""
    whole = conversation({}, answer)
    if not whole.messages or whole.messages[0]["role"] not in ("system", "user"):
        return False
    if _has_prompt(cells, whole, exactly=False):
        return True
    if is_turns(_prompt(cells)):
        return False
    raise BadRecord(
        "the answer is a whole conversation, and the prompt's column is no part of it. "
        "To train the conversation alone, give --data.columns '{question: \"\"}'."
    )


def _has_prompt(cells: Cells, chat: Chat, exactly: bool) -> bool:
    """Whether a user in the conversation asks what the record's prompt does."""
    asked = [message["content"].strip() for message in chat.messages if message["role"] == "user"]
    prompt = _prompt(cells)
    if is_turns(prompt):
        own = [message for message in conversation({}, prompt).messages if message["role"] == "user"]
        return bool(own) and own[-1]["content"].strip() in asked
    question = _question(cells).strip()
    if exactly:
        return question in asked
    return not question or any(question in text or text in question for text in asked)


def _opening(cells: Cells) -> Chat:
    """A conversation with the record's system message, tools and history."""
    chat = Chat()
    if "system" in cells:
        chat.instruct(as_text(cells["system"], "the system message"))
    if "tools" in cells:
        chat.offer(cells["tools"])
    if options := structured(cells.get("options"), "chat_template_kwargs"):
        if not isinstance(options, dict):
            raise BadRecord(f"chat_template_kwargs is {quote(options)}. Give an object.")
        chat.options = options
    history = structured(cells.get("history"), "the history") or []
    if is_turns(history):
        chat.extend(history)
    elif isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        _add_exchanges(chat, history)
    else:
        raise BadRecord(f"the history is {quote(history)}. Give a list of [question, answer] pairs.")
    return chat


def _add_exchanges(chat: Chat, pairs: Iterable[Any]) -> None:
    for question, answer in pairs:
        chat.say("user", as_text(question, "a question"))
        chat.say("assistant", as_text(answer, "an answer"))


def _check_media(cells: Cells, chat: Chat) -> None:
    if cells.get("media") in (None, "", "[]", []):
        return
    if any(_MEDIA_MARK.search(message["content"]) for message in chat.messages):
        raise BadRecord("the prompt refers to a video or sound, and only text and pictures can be read. Remove it.")
    chat.notes.add("videos and sounds are left out")
