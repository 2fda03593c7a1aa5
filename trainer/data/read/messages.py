"""Turns and tools in any of the usual spellings, to the one that chat templates read."""

import json
from dataclasses import dataclass, field
from typing import Any

from trainer.data.read.marks import ANSWER_MARKS, SPAN_MARKS, TURN_MARKS, Span, marked_spans, marks_of
from trainer.data.read.pictures import PICTURE, is_picture_part, named_by
from trainer.data.read.records import MAX_TURNS, BadRecord, as_text, column_name, quote, structured

Message = dict[str, Any]

_SPELLINGS = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt model bot function_call tool_call",
    "tool": "tool observation function function_response tool_response ipython",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_USUAL_KEYS = ({"role", "content"}, {"from", "value"})
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_READ_KEYS = {
    *("role", "from", "content", "value", "refusal", "name", "tool_call_id", "tool_calls", "function_call"),
    *(*_REASONING_KEYS, *TURN_MARKS, *SPAN_MARKS),
}
# ms-swift and XTuner write a question and its answer as one object.
_EXCHANGE_KEYS = (("human", "assistant"), ("user", "assistant"), ("input", "output"))


@dataclass
class _Content:
    text: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    pictures: list[Any] = field(default_factory=list)
    trained: list[Span] | None = None  # where its parts have marks of their own


@dataclass
class Chat:
    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # variables for the template
    start: int = 0  # turns before this one are only context
    untrained_turns: set[int] = field(default_factory=set)
    trained_spans: dict[int, list[Span]] = field(default_factory=dict)  # of answers that are trained in part
    trained_prompts: bool = False  # a mark asks to train a turn that is no answer
    pictures: list[Any] = field(default_factory=list)  # what each image part names, if anything
    notes: set[str] = field(default_factory=set)

    def say(self, role: str, content: str) -> None:
        self.extend([{"role": role, "content": content}])

    def extend(self, turns: Any) -> None:
        turns = structured(turns, "the list of messages")
        if isinstance(turns, dict):
            turns = [turns]
        if not isinstance(turns, list):
            raise BadRecord(f"the messages are {quote(turns)}. Give a list of objects with a role and content.")
        if len(self.messages) + len(turns) > MAX_TURNS:
            raise BadRecord(f"the conversation has over {MAX_TURNS:,} turns. Split it.")
        for number, turn in enumerate(turns, len(self.messages) + 1):
            try:
                self._add(structured(turn, "it"))
            except BadRecord as error:
                raise BadRecord(f"turn {number}: {error}") from None

    def offer(self, tools: Any) -> None:
        """Takes JSON schemas, wrapped or bare. LMFlow's descriptions in prose join the system message."""
        tools = structured(tools, "the list of tools") or []
        for tool in tools if isinstance(tools, list) else [tools]:
            if isinstance(tool, str) and not tool.lstrip().startswith("{"):
                self.instruct(tool)
                continue
            tool = structured(tool, "a tool")
            function = tool.get("function", tool) if isinstance(tool, dict) else None
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise BadRecord(f"the tool {quote(tool)} has no name. Give a JSON schema with a name.")
            bare = {key: value for key, value in function.items() if key != "type"}
            self.tools.append(tool if "function" in tool else {"type": "function", "function": bare})

    def instruct(self, text: str) -> None:
        """Adds to the system message, before any other turn is added."""
        if text.strip() and self.messages:
            self.messages[0]["content"] += "\n\n" + text
        elif text.strip():
            self.say("system", text)

    def default_system(self, text: str) -> None:
        """Gives a whole conversation a system message, unless it has one."""
        if self.messages and self.messages[0]["role"] == "system":
            if not self.messages[0]["content"].strip():
                self.messages[0]["content"] = text
            return
        self.messages.insert(0, {"role": "system", "content": text})
        self.start = max(self.start, 1) + 1  # a greeting stays context
        self.untrained_turns = {turn + 1 for turn in self.untrained_turns}
        self.trained_spans = {turn + 1: spans for turn, spans in self.trained_spans.items()}

    def _add(self, turn: Any) -> None:
        if _is_usual(turn):
            self.messages.append({"role": turn["role"], "content": turn["content"]})
            return
        if not isinstance(turn, dict):
            raise BadRecord(f"{quote(turn)} is no message. Give an object with a role and content.")
        marks: dict[str, bool] = {}
        if turn.keys() not in _USUAL_KEYS:
            turn = {column_name(key): value for key, value in turn.items() if value is not None}
            if self._add_exchange(turn):
                return
            marks = marks_of(turn)
            if unused := sorted(turn.keys() - _READ_KEYS):
                self.notes.add(f"keys of messages not used: {quote(unused)}")
        trained = all(marks.values())
        role, content = self._read(turn, trained)
        message: Message = {"role": role, "content": content.text}
        if len(turn) > 2:
            message |= {key: as_text(turn[key], key) for key in ("name", "tool_call_id") if key in turn}
        if content.reasoning.strip():
            message["reasoning_content"] = content.reasoning  # Templates read one or the other.
            message["thinking"] = content.reasoning
        if content.calls:
            message["tool_calls"] = [_call(call) for call in content.calls]
        if role == "assistant":
            self._add_answer(message, trained, content.trained)
            return
        if content.trained or any(flag for key, flag in marks.items() if key not in ANSWER_MARKS):
            self.trained_prompts = True
        elif marks and not trained:
            self.untrained_turns.add(len(self.messages))
        if not (role == "system" and self.messages == [message]):
            self.messages.append(message)
            self.pictures += content.pictures
        else:
            self.untrained_turns.discard(len(self.messages))

    def _add_exchange(self, turn: dict[str, Any]) -> bool:
        keys = next((pair for pair in _EXCHANGE_KEYS if turn.keys() >= set(pair)), None)
        if keys is None or turn.keys() & {"role", "from"}:
            return False
        others = {key: value for key, value in turn.items() if key not in (*keys, "system")}
        if turn.get("system"):
            self._add({"role": "system", "content": turn["system"]})
        self.say("user", turn[keys[0]])
        self._add(others | {"role": "assistant", "content": turn[keys[1]]})
        return True

    def _read(self, turn: dict[str, Any], trained: bool) -> tuple[str, _Content]:
        """The turn's role, and what it says."""
        given = turn.get("role", turn.get("from"))
        spelling = str(given).strip().lower()
        if spelling not in _ROLES:
            raise BadRecord(f"unknown role {quote(given)}. Use system, user, assistant or tool.")
        role = _ROLES[spelling]
        said = turn.get("content", turn.get("value", turn.get("refusal")))
        # To OpenAI a `function` turn is a call's result; to LMFlow it is the call.
        after_call = self.messages and "tool_calls" in self.messages[-1]
        if spelling.endswith("_call") or (spelling == "function" and "name" not in turn and not after_call):
            return "assistant", _Content(calls=_listed_calls(said))
        if said is None and role != "assistant":
            raise BadRecord("it has no content. Add some, or remove the turn.")
        content = _Content(said) if isinstance(said, str) else _read_parts(said, role, trained)
        if len(turn) > 2 or said is None:
            content.calls += _listed_calls(turn.get("tool_calls") or turn.get("function_call"))
            stated = next((turn[key] for key in _REASONING_KEYS if turn.get(key)), None)
            content.reasoning = as_text(stated, "the reasoning") or content.reasoning
            if (spans := marked_spans(turn, len(content.text))) is not None:
                content.trained = spans
        return role, content

    def _add_answer(self, message: Message, trained: bool, spans: list[Span] | None) -> None:
        if spans is not None:
            trained = bool(spans)
        if trained and not message["content"].strip() and "tool_calls" not in message:
            raise BadRecord("the answer is empty. Fill it in, or remove the record.")
        last = len(self.messages) - 1
        only_calls = message.keys() == {"role", "content", "tool_calls"} and not message["content"]
        if only_calls and last >= max(self.start, 1) and self.messages[last]["role"] == "assistant":
            # The model says its text and makes its calls in one go. Apart, it would learn to stop before a call.
            if trained == (last in self.untrained_turns):
                raise BadRecord("it continues the answer before it, and only one of them is trained. Mark both alike.")
            self.messages[last].setdefault("tool_calls", []).extend(message["tool_calls"])
            return
        if not trained:
            self.untrained_turns.add(len(self.messages))
        elif spans:
            self.trained_spans[len(self.messages)] = spans
        self.messages.append(message)


def _is_usual(turn: Any) -> bool:
    """Whether it is a question or an answer, spelled as templates read it. Most turns are."""
    if not isinstance(turn, dict) or len(turn) != 2 or turn.get("role") not in ("user", "assistant"):
        return False
    content = turn.get("content")
    return isinstance(content, str) and bool(content.strip())


def _read_parts(said: Any, role: str, turn_trained: bool) -> _Content:
    parts = said if isinstance(said, list) else [said]
    is_content = parts and all(_is_text_part(part) or is_picture_part(part) for part in parts)
    if role == "tool" and isinstance(said, dict | list) and not is_content:
        return _Content(json.dumps(said, ensure_ascii=False))
    content = _Content()
    spans = []
    marked = False
    others_trained = []
    for part in parts:
        if not isinstance(part, dict):
            part = {"text": part}
        marks = marks_of(part)
        marked = marked or bool(marks)
        trained = all(marks.values()) if marks else turn_trained and role == "assistant"
        kind = part.get("type", "text")
        value = next((part[key] for key in ("text", "value", "content") if key in part), None)
        if kind in ("thinking", "reasoning"):
            content.reasoning += as_text(part.get(kind, value), "the reasoning")
            others_trained.append(trained)
        elif kind == "tool_call" and role == "assistant":
            content.calls += _listed_calls(value)
            others_trained.append(trained)
        elif _is_text_part(part):
            start = len(content.text)
            content.text += as_text(value, "the content")
            if trained:
                spans.append((start, len(content.text)))
        elif is_picture_part(part) and role != "assistant":
            content.text += PICTURE
            content.pictures.append(named_by(part))
        else:
            readable = "an answer can only be text" if role == "assistant" else "only text and pictures can be read"
            raise BadRecord(f"the content has the part {quote(part)}, and {readable}. Remove it.")
    if marked:
        if any(trained != bool(spans) for trained in others_trained):
            raise BadRecord("its reasoning or call is marked apart from its text. Mark the turn as a whole.")
        content.trained = spans
    return content


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    if "type" not in part:
        return "text" in part
    return part["type"] in ("text", "input_text", "output_text") and bool(part.keys() & {"text", "value", "content"})


def _listed_calls(calls: Any) -> list[Any]:
    calls = structured(calls, "the tool call") or []
    return list(calls) if isinstance(calls, list) else [calls]


def _call(call: Any) -> dict[str, Any]:
    call = structured(call, "the tool call")
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRecord(f"the tool call {quote(call)} has no name. Give a name and arguments.")
    if not all(marks_of(call).values()):
        raise BadRecord("a tool call is marked apart from its turn. Mark the turn as a whole.")
    arguments = structured(function.get("arguments", function.get("parameters")), "a tool call's arguments") or {}
    if not isinstance(arguments, dict):
        raise BadRecord(f"a tool call's arguments are {quote(arguments)}. Give a JSON object.")
    identity = {"id": as_text(call["id"], "the call's id")} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
