"""Finds the delimiters of an assistant message by rendering sentinel messages with the chat template."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from trainer.data.read.messages import Chat, Message
from trainer.data.read.records import BadRecord, common_prefix_length
from trainer.data.render.template import Template
from trainer.errors import UserError

_PROMPT = "Zq7Prompt"
_REASONING = "Zq7Reasoning"
_CONTENT = "Zq7Content"
_TOOL = "Zq7Tool"

_MESSAGE: Message = {"role": "assistant", "content": _CONTENT}
_CALL = {"type": "function", "function": {"name": _TOOL, "arguments": {"key": "value"}}}
_CALL_MESSAGE: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_REASONING_FIELDS = {"thinking": _REASONING, "reasoning_content": _REASONING}

_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_TAG_OR_WORD = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)


class TagPair(NamedTuple):
    opening: str
    closing: str


THINK_TAGS = TagPair("<think>", "</think>")  # prompts and data use them under any template


@dataclass(frozen=True)
class Delimiters:
    """The defaults apply to text that has no chat template.

    Attributes:
        content: The text that encloses the content, without the stop token.
        call_prefix: The text that precedes a tool's name, if no other message contains it.
        generation_prompt: The text that follows a user message, with the template's default options.
        structural_ids: The special tokens that delimit texts and messages.
        has_response_template: `tokenizer.response_template` is set, and parses this chat template's output.
    """

    reasoning: TagPair = THINK_TAGS
    content: TagPair = TagPair("", "")  # noqa: RUF009
    call_prefix: str = ""
    generation_prompt: str = ""
    structural_ids: frozenset[int] = frozenset()
    has_response_template: bool = False


def find_delimiters(tokenizer: PreTrainedTokenizerBase) -> Delimiters:
    boundary_ids = frozenset({tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id} - {None})
    try:
        template = Template(tokenizer)
    except (UserError, ValueError):  # no usable chat template, which plain text does not need
        return Delimiters(structural_ids=boundary_ids)
    generation_prompt = _render_after_prompt(template)
    content_text = _render_after_prompt(template, _MESSAGE)
    reasoning_text = _render_after_prompt(template, _MESSAGE | _REASONING_FIELDS)
    call_text = _render_after_prompt(template, _CALL_MESSAGE)
    history = _render_after_prompt(template, _MESSAGE, {"role": "user", "content": "Next"})

    reasoning = _find_reasoning_tags(generation_prompt, content_text, reasoning_text)
    if reasoning is None:  # some templates write reasoning only before a tool call
        reasoning_call_text = _render_after_prompt(template, _CALL_MESSAGE | _REASONING_FIELDS)
        reasoning = _find_reasoning_tags(generation_prompt, call_text, reasoning_call_text) or THINK_TAGS

    def get_body(text: str) -> str:
        return _remove_common_prefix(text, generation_prompt).rpartition(reasoning.closing)[2]

    content_opening, _, suffix = get_body(content_text).partition(_CONTENT)
    closing_tokens = template.control.findall(suffix)
    call_prefix = _find_call_prefix(get_body(call_text))
    special_tokens = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return Delimiters(
        reasoning=reasoning,
        content=TagPair(
            opening=content_opening.strip() if _CONTENT in content_text else "",
            closing=closing_tokens[0] if len(closing_tokens) > 1 else "",
        ),
        call_prefix="" if call_prefix in content_text + reasoning_text else call_prefix,
        generation_prompt=generation_prompt,
        structural_ids=boundary_ids | {index for index, token in special_tokens.items() if token in history},
        has_response_template=_check_response_template(tokenizer, content_text),
    )


def _render_after_prompt(template: Template, *messages: Message) -> str:
    """Returns the text after a first user message, or "" if the template rejects `messages`."""
    with suppress(BadRecord):
        chat = template.adapt(Chat([{"role": "user", "content": _PROMPT}, *messages]))
        return template.render(chat.messages, chat, prompt=not messages).rpartition(_PROMPT)[2]
    return ""


def _remove_common_prefix(text: str, *other_texts: str) -> str:
    """Compares whole tags and words, so that `<think>` and `</think>` have no common prefix."""
    units = _TAG_OR_WORD.findall(text)
    return "".join(units[min(common_prefix_length(units, _TAG_OR_WORD.findall(other)) for other in other_texts) :])


def _find_reasoning_tags(generation_prompt: str, text: str, reasoning_text: str) -> TagPair | None:
    """`text` and `reasoning_text` are one message, rendered without and with reasoning."""
    before, sentinel, after = reasoning_text.partition(_REASONING)
    if not sentinel:
        return None
    if THINK_TAGS.closing in after:
        return THINK_TAGS
    body = _remove_common_prefix(text, generation_prompt, reasoning_text)
    opening = _remove_common_prefix(before, generation_prompt, text).strip() or "".join(re.findall(_TAG, before)[-1:])
    closing = (after.removesuffix(body).strip() or after).partition(_CONTENT)[0].strip()
    return TagPair(opening, closing) if opening and closing else None


def _find_call_prefix(call_body: str) -> str:
    """Returns the text from the last tag before the tool's name up to that name, or up to its JSON object."""
    before, sentinel, _ = call_body.partition(_TOOL)
    before = before.partition("{")[0] if sentinel else ""
    start = max((tag.start() for tag in re.finditer(_TAG, before)), default=0)
    return before[start:].rstrip("[").strip()


def _check_response_template(tokenizer: PreTrainedTokenizerBase, content_text: str) -> bool:
    """`data.chat_template` can replace the chat template that `response_template` was written for."""
    if getattr(tokenizer, "response_template", None):
        with suppress(ValueError):
            message = tokenizer.parse_response(_CONTENT, prefix=content_text.partition(_CONTENT)[0])
            return message.get("content", "").strip() == _CONTENT
    return False
