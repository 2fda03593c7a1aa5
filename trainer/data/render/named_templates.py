"""The chat templates that `data.chat_template` knows by name. Both write tools, calls and reasoning."""

import json

from transformers import PreTrainedTokenizerBase

from trainer.data.render.encoder import start_text

# For models without a template: ordinary words for the roles, and the end token after each answer.
_PLAIN = r"""
{%- if tools %}
    {{- 'Tools:\n' }}
    {%- for tool in tools %}{{ (tool.function if tool.function is defined else tool) | tojson }}{{ '\n' }}{% endfor %}
    {{- '\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message['role'] == 'assistant' %}
        {{- 'Assistant:\n' }}
        {%- if message['reasoning_content'] %}<think>{{ message['reasoning_content'] }}</think>{{ '\n' }}{% endif %}
        {{- message['content'] or '' }}
        {%- for call in message['tool_calls'] or [] %}
            {%- if message['content'] or not loop.first %}{{ '\n' }}{% endif %}
            {{- '<tool_call>' + (call.function if call.function is defined else call) | tojson + '</tool_call>' }}
        {%- endfor %}
        {{- (eos_token or sep_token) + '\n' }}
    {%- else %}
        {{- message['role'] | capitalize + ':\n' + message['content'] + '\n\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}
""".strip()

# Tools are offered in the system turn, and a call's result comes back in a turn of its own.
_CHATML = r"""
{%- set instructed = messages and messages[0]['role'] == 'system' %}
{%- if instructed or tools %}
    {{- '<|im_start|>system\n' }}
    {%- if instructed %}{{ messages[0]['content'] }}{% endif %}
    {%- if tools %}
        {{- '\n\n<tools>\n' if instructed else '<tools>\n' }}
        {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
        {{- '</tools>' }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in (messages[1:] if instructed else messages) %}
    {{- '<|im_start|>' + message['role'] + '\n' }}
    {%- if message['reasoning_content'] %}{{ '<think>\n' + message['reasoning_content'] + '\n</think>\n\n' }}{% endif %}
    {{- message['content'] or '' }}
    {%- for call in message['tool_calls'] or [] %}
        {%- if message['content'] or not loop.first %}{{ '\n' }}{% endif %}
        {{- '<tool_call>\n' + (call.function if call.function is defined else call) | tojson + '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()

TEMPLATES = {"plain": _PLAIN, "chatml": _CHATML}


def named_template(name: str, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """It opens with any token that the tokenizer puts before a text. `plain` is None without an end token."""
    if name == "plain" and not (tokenizer.eos_token or tokenizer.sep_token):
        return None
    start = start_text(tokenizer)
    opening = f"{{{{- {json.dumps(start, ensure_ascii=False)} }}}}\n" if start else ""
    return opening + TEMPLATES[name]
