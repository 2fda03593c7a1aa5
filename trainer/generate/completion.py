"""Parses a completion into reasoning, content and tool calls, by the rules of its chat template."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from trainer.generate.calls import Call, build_unparsed_call, find_calls
from trainer.generate.delimiters import THINK_TAGS, Delimiters, TagPair, find_delimiters
from trainer.generate.sampler import Answer

PROMPT_SUFFIX_TOKENS = 32  # searched for an opening reasoning tag


class ParsedCompletion(str):
    """A completion's content. Tool calls remain in it, in the template's syntax, so that writing it loses none.

    Attributes:
        text: The entire completion, with its special tokens and without the stop token.
        reasoning: Without its delimiters.
        tool_calls: Each call's name and arguments. A call that cannot be parsed has the name "".
        has_unfinished_reasoning: The completion ends inside its reasoning, so the content is empty.
    """

    text: str
    reasoning: str
    tool_calls: list[Call]
    has_unfinished_reasoning: bool


@dataclass
class _Fields:
    content: str
    reasoning: str
    tool_calls: list[Call]
    has_unfinished_reasoning: bool


class CompletionParser:
    """Without a tokenizer it parses only text, with `<think>` tags as the reasoning delimiters."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase = None) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _delimiters(self) -> Delimiters:
        return Delimiters() if self._tokenizer is None else find_delimiters(self._tokenizer)

    def decode_tokens(self, tokens: np.ndarray, has_stop_token: bool) -> str:
        """Omits the stop token, unless it is the only token and delimits no message: then it is a label."""
        is_label = len(tokens) == 1 and int(tokens[0]) not in self._delimiters.structural_ids
        return self._tokenizer.decode((tokens[:-1] if has_stop_token and not is_label else tokens).tolist())

    def parse_tokens(
        self, answer: Answer, prompt: np.ndarray | None = None, tool_names: Collection[str] = ()
    ) -> ParsedCompletion:
        structural_ids = self._delimiters.structural_ids.intersection(answer.tokens[: -1 if answer.stopped else None])
        structural_tokens = self._tokenizer.convert_ids_to_tokens(sorted(map(int, structural_ids)))
        return self.parse_text(self.decode_tokens(answer.tokens, answer.stopped), prompt, tool_names, structural_tokens)

    def is_inside_delimiter(self, text: str) -> bool:
        """Returns whether the next tokens could make the end of a partial completion a delimiter or one character."""
        tags = (*self._delimiters.reasoning, *self._delimiters.content, *THINK_TAGS)
        return text.endswith(("\N{REPLACEMENT CHARACTER}", *(tag[:end] for tag in tags for end in range(1, len(tag)))))

    def parse_text(
        self,
        text: str,
        prompt: np.ndarray | None = None,
        tool_names: Collection[str] = (),
        structural_tokens: Collection[str] = (),
    ) -> ParsedCompletion:
        """Parses a decoded completion.

        Args:
            text: With its special tokens, and without the stop token.
            prompt: Token ids, which may end by opening the reasoning. The default is the generation prompt.
            tool_names: Names that make the arguments after them a call, even without the template's call prefix.
            structural_tokens: Generated message delimiters, which are removed from the content.
        """
        fields = self._parse_by_delimiters(text, prompt, tool_names)
        if fields.content and self._can_use_response_template(prompt):
            fields = self._parse_by_response_template(text, prompt, fields)
        content = fields.content
        if not fields.tool_calls:
            for token in structural_tokens:
                content = content.replace(token, "")
        completion = ParsedCompletion(content)
        completion.text = text
        completion.reasoning = fields.reasoning
        completion.tool_calls = fields.tool_calls
        completion.has_unfinished_reasoning = fields.has_unfinished_reasoning
        return completion

    def _parse_by_delimiters(self, text: str, prompt: np.ndarray | None, tool_names: Collection[str]) -> _Fields:
        delimiters = self._delimiters
        prompt_suffix = self._decode_prompt(prompt if prompt is None else prompt[-PROMPT_SUFFIX_TOKENS:]).rstrip()
        blocks = []
        for tags in dict.fromkeys((delimiters.reasoning, THINK_TAGS)):
            text, tagged_blocks = _split_reasoning(text, tags, prompt_suffix)
            blocks += tagged_blocks
        reasoning = "\n".join(block.strip() for block, _ in blocks).strip()
        if not all(closing for _, closing in blocks):
            return _Fields("", reasoning, [], has_unfinished_reasoning=True)
        if delimiters.content.opening:
            text = text.split(delimiters.content.opening, 1)[-1]
        content = text.removesuffix(delimiters.content.closing)
        tool_calls = find_calls(content, tool_names, delimiters.call_prefix)
        return _Fields(content, reasoning, tool_calls, has_unfinished_reasoning=False)

    def _parse_by_response_template(self, text: str, prompt: np.ndarray | None, fields: _Fields) -> _Fields:
        """Overrides `fields` with those that `tokenizer.response_template` finds."""
        try:
            message = self._tokenizer.parse_response(text, prefix=self._decode_prompt(prompt))
            functions = [call.get("function", call) for call in message.get("tool_calls", ())]
            tool_calls = [(function["name"], function.get("arguments", {})) for function in functions]
        except (ValueError, KeyError, TypeError, AttributeError):  # the model wrote a malformed call
            return replace(fields, tool_calls=fields.tool_calls or [build_unparsed_call(fields.content)])
        reasoning = message.get("reasoning_content") or message.get("thinking")
        if tool_calls or fields.tool_calls or not reasoning:
            return replace(fields, reasoning=reasoning or fields.reasoning, tool_calls=tool_calls or fields.tool_calls)
        content = message.get("content", "")
        is_unfinished = not content and text.rstrip().endswith(reasoning.strip())
        return _Fields(content, reasoning, [], is_unfinished)

    def _decode_prompt(self, prompt: np.ndarray | None) -> str:
        if prompt is None or self._tokenizer is None:
            return self._delimiters.generation_prompt
        return self._tokenizer.decode(prompt.tolist())

    def _can_use_response_template(self, prompt: np.ndarray | None) -> bool:
        """transformers would take a prompt that has no messages for the start of the content."""
        delimiters = self._delimiters
        return delimiters.has_response_template and (
            prompt is None or not delimiters.structural_ids.isdisjoint(prompt[1:].tolist())
        )


def _split_reasoning(text: str, tags: TagPair, prompt_suffix: str) -> tuple[str, list[tuple[str, str]]]:
    """Returns the text outside the reasoning, and each block's text and closing tag ("" if it is unfinished)."""
    # Other templates' closing delimiters also separate tool calls, so only `</think>` implies its opening tag.
    omits_opening = tags == THINK_TAGS and tags.closing in text.partition(tags.opening)[0]
    if omits_opening or prompt_suffix.endswith(tags.opening):
        text = tags.opening + text
    block = re.compile(rf"{re.escape(tags.opening)}(.*?)({re.escape(tags.closing)}|\Z)", re.DOTALL)
    blocks = block.findall(text)
    return block.sub("", text).lstrip() if blocks else text, blocks
