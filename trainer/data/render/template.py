"""A model's chat template, and what probing it with made-up conversations shows about it."""

import contextlib
import datetime
import functools
import itertools
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import jinja2
from transformers import PreTrainedTokenizerBase

from trainer.console import printable
from trainer.data.read.messages import Chat, Message
from trainer.data.read.pictures import PICTURE, as_parts
from trainer.data.read.records import BadRecord, common_prefix_length, quote
from trainer.data.render.encoder import BREAK, any_of, overrides
from trainer.errors import UserError

MARK = "Zq7Mark"
CURE = "Take that out of the data, or use a template that writes it: --data.chat_template FILE, plain or chatml."
_MARKS = re.compile(MARK + r"[\dx]+[A-Z]")

_USER: Message = {"role": "user", "content": "Question"}
_ANSWER: Message = {"role": "assistant", "content": MARK}
_FUNCTION = {"name": "tool", "arguments": {"key": MARK}}
_CALL: Message = _ANSWER | {"content": "", "tool_calls": [{"id": "a" * 9, "type": "function", "function": _FUNCTION}]}
_RESULT: Message = {"role": "tool", "content": "Result", "name": "tool", "tool_call_id": "a" * 9}


class _CallSpelling(NamedTuple):
    """What a template wants of a tool call."""

    arguments_as_text: bool = False
    with_ids: bool = False


class _Ending(NamedTuple):
    token: str  # that ends an answer
    missing: str = ""  # the text to add, where the template does not write the token


def _tool(name: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": ["key"]}
    return {"type": "function", "function": {"name": name, "description": "Tool", "parameters": schema}}


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, words: Collection[str] = (), picture_mark: str = "") -> None:
        """`words` are special tokens that messages may use all the same, unless they open or close turns.

        `picture_mark` is what the template writes for a picture, if conversations may have any.
        """
        self.tokenizer = tokenizer
        self._picture_mark = picture_mark
        # One date throughout, so that a conversation's renderings agree across midnight.
        self._variables = tokenizer.special_tokens_map | {"strftime_now": datetime.date.today().strftime}
        self._own_method = overrides(tokenizer, "apply_chat_template")
        self._compiled: dict[bool, jinja2.Template] = {}
        self._endings: dict[bool, _Ending] = {}
        self._shapes_kept: set[tuple[Any, ...]] = set()
        self._call_counts_kept: set[int] = set()
        self._wants_parts = False  # some multimodal templates read no content that is plain text
        if MARK not in self._probe([_USER, _ANSWER]):
            self._wants_parts = MARK in self._probe([_in_parts(_USER), _in_parts(_ANSWER)])
        self._history = self._probe([_USER, _ANSWER, _USER])
        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        self.control = any_of(text for text in added if self.is_control(text, added[text] and text not in words))

    def is_control(self, token: str, special: bool = False) -> bool:
        """Whether a token shapes the conversation. Not every tokenizer marks its role tokens as special."""
        if len(token.strip()) < 2 or token in ("<think>", "</think>"):  # Those are an answer's own to write.
            return False
        return special or (token in self._history and not token.isalnum())

    def render(self, messages: list[Message], chat: Chat, prompt: bool = False) -> str:
        if not (self._picture_mark or self._wants_parts):
            return self._render(messages, chat, prompt)
        pictures = sum(message["content"].count(PICTURE) for message in messages)
        messages = [_in_parts(turn) if self._wants_parts or PICTURE in turn["content"] else turn for turn in messages]
        text = self._render(messages, chat, prompt)
        if self._picture_mark and text.count(self._picture_mark) != pictures:
            raise BadRecord(f"the chat template does not write {self._picture_mark} once for each picture. {CURE}")
        return text

    def _render(self, messages: list[Message], chat: Chat, prompt: bool) -> str:
        """What `apply_chat_template` gives, without its checks and copies, which cost more than the rendering."""
        template = self._compiled.get(bool(chat.tools)) or self._compile(bool(chat.tools))
        given = {"messages": messages, "tools": chat.tools or None, "documents": None, "add_generation_prompt": prompt}
        try:
            if self._own_method:
                return self.tokenizer.apply_chat_template(given.pop("messages"), tokenize=False, **chat.options | given)
            context = template.new_context({**self._variables, **chat.options, **given}, shared=True)
            return "".join(template.root_render_func(context))
        except Exception as error:  # A template is a program, and may raise anything.
            reason = printable(" ".join(str(error).split())[:300])
            raise BadRecord(f"the chat template cannot write this conversation ({reason}). {CURE}") from None

    def writes_pictures(self) -> bool:
        return bool(self._probe([_USER | {"content": f"{PICTURE}Question"}]))

    def adapt(self, chat: Chat) -> Chat:
        """The conversation as this template wants it, with any control token in it kept as text."""
        messages = [turn if self._is_plain(turn) else self._escape(turn) for turn in chat.messages]
        options = chat.options
        if any("tool_calls" in message for message in messages):
            messages = _spell_calls(messages, self._call_spelling)
        if any("thinking" in message or "</think>" in message["content"] for message in messages):
            options = {"enable_thinking": True} | options
            messages = [_lift_reasoning(message) for message in messages] if self._wraps_reasoning else messages
        return Chat(messages, chat.tools and self._escape(chat.tools), options)

    def close(self, answer: str, calls: bool) -> tuple[str, str, str]:
        """Splits a rendered last turn into the part through its end-of-turn token, that token, and the rest."""
        if calls not in self._endings:
            self._endings[calls] = self._find_ending(calls)
        token, missing = self._endings[calls]
        head, found, tail = answer.rpartition(token)
        if missing:
            return answer + missing, token, ""
        if not found:
            return answer.rstrip() + token, token, ""
        return head + token, token, tail

    def check_context(self, messages: list[Message], chat: Chat, prompt: bool = True) -> None:
        """Stops if the template leaves out part of the context. Each shape of conversation is tried once."""
        turns = ((turn["role"], bool(turn["content"]), len(turn.get("tool_calls", ()))) for turn in messages)
        shape = (prompt, len(chat.tools), *turns)
        if shape in self._shapes_kept:
            return
        wanted = {f"{MARK}{number}T": "the tools" for number in range(len(chat.tools))}
        tools = list(map(_tool, wanted))
        marked = []
        for number, message in enumerate(messages, 1):
            if "tool_calls" in message:
                message, marks = self._mark_calls(message, number)
                wanted |= marks
            elif message["content"]:
                message = message | {"content": f"{MARK}{number}M"}
                wanted[message["content"]] = f"the {message['role']} message in turn {number}"
            marked.append(message)
        _check_marks(self.render(marked, Chat(tools=tools, options=chat.options), prompt), wanted)
        self._shapes_kept.add(shape)

    def check_calls(self, message: Message, chat: Chat, turn: int) -> None:
        """Stops if the template leaves out any of an answer's calls. Each number of calls is tried once."""
        count = len(message["tool_calls"])
        if count not in self._call_counts_kept:
            marked, wanted = self._mark_calls(message, turn + 1)
            _check_marks(self.render([*chat.messages[:turn], marked], chat), wanted)
            self._call_counts_kept.add(count)

    def _mark_calls(self, message: Message, number: int) -> tuple[Message, dict[str, str]]:
        """The message with a mark for each call's name and arguments, and what each mark stands for."""
        calls = []
        wanted = {}
        for place, call in enumerate(message["tool_calls"], 1):
            name = f"{MARK}{number}x{place}C"
            argument = f"{MARK}{number}x{place}A"
            arguments = json.dumps({"key": argument}) if self._call_spelling.arguments_as_text else {"key": argument}
            calls.append(call | {"function": {"name": name, "arguments": arguments}})
            which = "the tool call" if len(message["tool_calls"]) == 1 else f"tool call {place}"
            wanted[name] = f"{which} in turn {number}"
            wanted[argument] = f"the arguments of {which} in turn {number}"
        return message | {"tool_calls": calls}, wanted

    def _compile(self, tools: bool) -> jinja2.Template:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        if not self.tokenizer.chat_template:
            raise UserError("The tokenizer has no chat template and no end token. Give data.chat_template.")
        try:
            source = self.tokenizer.get_chat_template(tools=[_tool("tool")] if tools else None)
            template = _compile_jinja_template(source)
        except jinja2.TemplateSyntaxError as error:
            problem = f"line {error.lineno} of the chat template is not valid Jinja ({quote(error.message)})"
            raise UserError(f"{problem}. Correct data.chat_template.") from None
        # Jinja would merge these for each rendering, which from its own chained mapping is a third of the time.
        self._variables = {**template.globals, **self._variables}
        template.globals = dict(template.globals)
        return self._compiled.setdefault(tools, template)

    def _is_plain(self, message: Message) -> bool:
        """Whether it is only a role and text, with no control token."""
        return len(message) == 2 and not self.control.search(message["content"])

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.control.sub(_broken, value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value

    def _probe(self, messages: list[Message]) -> str:
        calls = any("tool_calls" in message for message in messages)
        for opening in ([], [_USER | {"role": "system"}]):
            with contextlib.suppress(BadRecord):
                return self.render([*opening, *messages], Chat(tools=[_tool("tool")] if calls else []))
        return ""

    @functools.cached_property
    def _wraps_reasoning(self) -> bool:
        """Whether the template writes think tags of its own even around an answer that has them."""
        return self._probe([_USER, _ANSWER | {"content": "<think>\nWhy\n</think>\n\nBecause"}]).count("</think>") > 1

    @functools.cached_property
    def _call_spelling(self) -> _CallSpelling:
        bare = _CALL | {"tool_calls": [{"type": "function", "function": _FUNCTION}]}
        for with_ids, as_text in itertools.product((False, True), repeat=2):
            spelling = _CallSpelling(as_text, with_ids)
            text = self._probe(_spell_calls([_USER, bare, {"role": "tool", "content": "Result"}], spelling))
            if MARK in text and "Result" in text and str(_FUNCTION["arguments"]) not in text:
                return spelling
        return _CallSpelling()

    def _find_ending(self, calls: bool) -> _Ending:
        turns = _spell_calls([_USER, _CALL, _RESULT], self._call_spelling) if calls else [_USER, _ANSWER, _USER]
        last = self._probe(turns[:2]).rpartition(MARK)[2]  # what follows an answer that ends the conversation
        inner = self._probe(turns).rpartition(MARK)[2]  # and one that does not
        end = self.tokenizer.eos_token
        written = self.control.findall(last)
        if calls:
            usual = self._find_ending(calls=False)
            if usual.token in written:
                return _Ending(usual.token)
            if written and not usual.missing:
                return _Ending(written[-1])
        elif written:
            # Some templates add the end token after the whole conversation. That one closes no turn.
            closing = written[: common_prefix_length(written, self.control.findall(inner))]
            return _Ending(end if end in closing else written[0])
        # Others write nothing after an answer, and the model stops by opening the next turn.
        following = inner[len(last) :]
        if inner.startswith(last) and (opening := self.control.match(following.lstrip())):
            return _Ending(opening[0], following[: following.index(opening[0])] + opening[0])
        if not end:
            raise UserError("The chat template ends answers with no special token, and the tokenizer has no eos_token.")
        return _Ending(end)


def _in_parts(message: Message) -> Message:
    return message | {"content": list(as_parts(message["content"]))}


def _check_marks(text: str, wanted: dict[str, str]) -> None:
    found = set(_MARKS.findall(text))
    for mark, what in wanted.items():
        if mark not in found:
            raise BadRecord(f"the chat template does not write {what}. {CURE}")


def _broken(match: re.Match[str]) -> str:
    return match[0][0] + BREAK + match[0][1:]


def _lift_reasoning(message: Message) -> Message:
    inline = re.match(r"\s*<think>(.*?)</think>", message["content"], re.DOTALL)
    if not inline or message["role"] != "assistant" or "thinking" in message:
        return message
    reasoning = inline[1].strip()
    content = message["content"][inline.end() :].lstrip()
    return message | {"content": content, "reasoning_content": reasoning, "thinking": reasoning}


def _spell_calls(messages: list[Message], spelling: _CallSpelling) -> list[Message]:
    spelled = []
    waiting: list[dict[str, Any]] = []
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [dict(call) for call in message["tool_calls"]]
            for place, call in enumerate(calls):
                if spelling.arguments_as_text:
                    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                    call["function"] = call["function"] | {"arguments": arguments}
                if spelling.with_ids:
                    call.setdefault("id", f"call{number:03}{place:02}")
            message = message | {"tool_calls": calls}
            waiting = list(calls)
        elif spelling.with_ids and message["role"] == "tool" and waiting:
            call = waiting.pop(0)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        spelled.append(message)
    return spelled
