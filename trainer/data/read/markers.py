"""Detects text that another chat template has already formatted, and other trainers' placeholders.

A marker counts only in the position where a template or a trainer puts it. Elsewhere the text may be about the marker.
"""

import re
from collections.abc import Callable

from trainer.data.read.messages import Chat
from trainer.data.read.records import AmbiguousRecord, quote

_SUFFIX_CHARACTERS = 80
_SEQUENCE_START = r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|<｜begin▁of▁sentence｜>)?\s*"
_TURN_TOKEN = (
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<\|start\|>|<start_of_turn>)(?=system|user)"
    r"|<\|(?:system|user|prompter)\|>|<｜User｜>|\[INST\]"
)
_TOKEN_PREFIX = re.compile(rf"{_SEQUENCE_START}({_TURN_TOKEN})")
_PROMPT_PREFIX = re.compile(rf"{_SEQUENCE_START}({_TURN_TOKEN}|### ?(?:Human|User):)")
_PROMPT_SUFFIX = re.compile(
    r"((?:<\|im_start\|>|<\|start\|>)assistant|<start_of_turn>model|assistant<\|end_header_id\|>|<\|assistant\|>"
    r"|<｜Assistant｜>|\[/INST\]|### ?(?:Response|Assistant):|(?<=\n)Assistant:|ASSISTANT:)\s*\Z"
)
_COMPLETION_SUFFIX = re.compile(
    r"(<\|(?:im_end|eot_id|end|endoftext|end_of_text)\|>|<end_of_turn>|<｜end▁of▁sentence｜>|</s>)\s*\Z"
)
# LLaVA's and ms-swift's at an edge of the prompt; Qwen-VL's, Phi's and MiniGPT's, and ms-swift's for grounding.
_MEDIA_PREFIX = re.compile(r"\s*(<image>|<video>|<audio>)")
_MEDIA_SUFFIX = re.compile(r"(?<=\n)(<image>|<video>|<audio>)\s*\Z")
_MEDIA_PLACEHOLDER = re.compile(r"(<img>[^<>\s]+\.\w{3,4}</img>|<\|image_\d+\|>|<ImageHere>|<ref-object>)")
_IDENTITY_PLACEHOLDER = re.compile(r"\{\{(?:name|author|NAME|AUTHOR)\}\}")  # LLaMA-Factory's and ms-swift's
_CODE_CHARACTER = re.compile(r"[`<=\"]")


def check_chat_markers(chat: Chat, allow_image_text: bool) -> None:
    """Raises AmbiguousRecord if a message has a turn marker or a placeholder that would be trained as text.

    Args:
        allow_image_text: `data.columns` disables images, so `<image>` is text.
    """
    prompt_has_braces = False
    for turn_number, message in enumerate(chat.messages, 1):
        content = message["content"]
        suffix_start = max(len(content) - _SUFFIX_CHARACTERS, 0)
        if message["role"] == "assistant":
            marker = _COMPLETION_SUFFIX.search(content, suffix_start)
            if marker and marker[1] == "</s>" and "<s>" in content:  # HTML
                marker = None
            placeholder = None if prompt_has_braces else _IDENTITY_PLACEHOLDER.search(content)
            if placeholder and not _CODE_CHARACTER.search(content):
                raise AmbiguousRecord(
                    f"turn {turn_number} has {quote(placeholder[0])}, another trainer's placeholder, which would be "
                    "trained literally. Replace it with its value."
                )
        else:
            prompt_has_braces = prompt_has_braces or "{{" in content
            if message["role"] == "tool":
                continue
            marker = _PROMPT_PREFIX.match(content) or _PROMPT_SUFFIX.search(content, suffix_start)
            media = _MEDIA_PREFIX.match(content) or _MEDIA_SUFFIX.search(content, suffix_start)
            media = media or _MEDIA_PLACEHOLDER.search(content)
            if media and not (allow_image_text and media[1] == "<image>") and f"</{media[1][1:]}" not in content:
                raise AmbiguousRecord(
                    f"turn {turn_number} has {quote(media[1])}, another trainer's placeholder for media, which would "
                    "be trained literally. Remove it, or write <image> and add an images column."
                )
        if marker:
            raise AmbiguousRecord(
                f"turn {turn_number} has the turn marker {quote(marker[1])}, so the chat template would format it "
                "twice. Remove the markers, or give formatted text as prompt and completion, without data.system."
            )


def check_text_markers(text: str, is_model_marker: Callable[[str], bool]) -> None:
    """Raises AmbiguousRecord if `text`, which goes through no template, opens with another model's turn marker."""
    marker = _TOKEN_PREFIX.match(text)
    if marker and not is_model_marker(marker[1]):
        raise AmbiguousRecord(
            f"the text opens with {quote(marker[1])}, a turn marker of another model's chat template, which would be "
            "trained literally. Give the conversation as messages."
        )
