"""The formats of a language model's data. A new one is a `Format` here, and a function that reads it."""

from trainer.data.read.answers import read_answer, read_spans, read_text
from trainer.data.read.columns import Format, Formats
from trainer.data.read.tokens import MASKS, read_tokens

WEIGHT_NAMES = ("weight", "sample_weight")
NAMES = {
    "input_ids": ("input_ids",),
    "segments": ("segments",),
    "messages": ("messages", "conversations", "conversation"),
    "question": ("question", "instruction", "prompt", "src", "query", "problem", "user"),
    "input": ("input",),
    "context": ("context",),
    "answer": ("answer", "output", "completion", "tgt", "response", "solution", "target", "assistant"),
    "text": ("text",),
    "chosen": ("chosen", "preferred_output", "chosen_response", "chosen_messages"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "rejected_messages"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "options": ("chat_template_kwargs",),
    "images": ("images", "image"),
    "media": ("videos", "audios"),
    "label": ("label", "kto_tag"),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "completion_mask": ("completion_mask",),
    "assistant_masks": ("assistant_masks",),
    "loss_mask": ("loss_mask",),
    "weight": WEIGHT_NAMES,
}
BESIDE_MESSAGES = ("system", "tools", "options", "media")
BESIDE_QUESTION = ("question", "input", "context", "history", *BESIDE_MESSAGES)

ANSWER_FORMATS = Formats(
    names=NAMES,
    formats=(
        Format(read_tokens, ("input_ids",), ("labels", "attention_mask", *MASKS), title="token ids"),
        Format(read_answer, ("messages",), ("answer", "label", *BESIDE_MESSAGES)),
        Format(read_answer, ("question", "answer"), ("label", *BESIDE_QUESTION)),
        Format(read_answer, ("input", "answer"), ("label", *BESIDE_QUESTION)),
        Format(read_text, ("text",), title="plain text"),
        Format(read_spans, ("segments",), title="Axolotl segments"),
    ),
    wanted="messages, question and answer, prompt and completion, text or input_ids",
    example=("question", "answer"),
)
