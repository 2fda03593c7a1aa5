"""Makes a system prompt the default of a chat template, so that every tool which applies the template uses it."""

import copy
import json
import re
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerBase

from trainer.data.read.messages import Chat
from trainer.data.read.records import BadRecord
from trainer.data.render.template import Template

# It follows `Chat.default_system`. The prompt is a string literal, so Jinja evaluates none of it.
_PREFIX = """{%- set default_system_content = CONTENT %}
{%- if not messages or messages[0]['role'] not in ['system', 'developer'] %}
    {%- set messages = [{'role': 'system', 'content': default_system_content}] + messages %}
{%- elif messages[0]['content'] is string and not messages[0]['content'] | trim %}
    {%- set messages = [{'role': 'system', 'content': default_system_content}] + messages[1:] %}
{%- endif %}
"""
_PREFIX_PATTERN = re.compile(re.escape(_PREFIX).replace("CONTENT", "[^\n]*"))


def add_default_system_prompt(tokenizer: PreTrainedTokenizerBase, system_prompt: str) -> PreTrainedTokenizerBase:
    """Returns a modified copy, or `tokenizer` itself if its template cannot render a system message."""
    if not tokenizer.chat_template:
        return tokenizer
    user_message = {"role": "user", "content": "Question"}
    try:
        expected = _render_prompt(tokenizer, [{"role": "system", "content": system_prompt}, user_message])
    except BadRecord:
        return tokenizer
    modified = copy.deepcopy(tokenizer)
    # Some multimodal templates only read content that is a list of parts.
    for content in (system_prompt, [{"type": "text", "text": system_prompt}]):
        prefix = _PREFIX.replace("CONTENT", json.dumps(content, ensure_ascii=False))
        modified.chat_template = _map_templates(tokenizer.chat_template, prefix.__add__)
        try:
            if _render_prompt(modified, [user_message]) == expected:
                return modified
        except BadRecord:
            continue
    return tokenizer


def remove_default_system_prompt(tokenizer: PreTrainedTokenizerBase) -> None:
    """Reverts `add_default_system_prompt` in place."""
    if tokenizer.chat_template:
        tokenizer.chat_template = _map_templates(tokenizer.chat_template, lambda text: _PREFIX_PATTERN.sub("", text))


def _map_templates(chat_template: str | dict[str, str], transform: Callable[[str], str]) -> str | dict[str, str]:
    if isinstance(chat_template, dict):
        return {name: transform(text) for name, text in chat_template.items()}
    return transform(chat_template)


def _render_prompt(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, Any]]) -> str:
    return Template(tokenizer).render(messages, Chat(), prompt=True)
