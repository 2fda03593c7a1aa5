"""The marks by which other trainers' data says that a turn, or part of one, is not trained."""

import re
from typing import Any

from trainer.data.read.records import BadRecord, as_flag, quote, structured

Span = tuple[int, int]  # characters of a message's content

# OpenAI's and ms-swift's, which their makers read on answers alone; then Axolotl's, LLaMA-Factory's and others'.
ANSWER_MARKS = ("weight", "loss", "loss_scale")
TURN_MARKS = (*ANSWER_MARKS, "train", "training", "trainable", "loss_weight", "loss_mask", "step_loss_mask", "masked")
SPAN_MARKS = ("train_detail", "train_details", "training_detail")
_COULD_MARK = re.compile(r"(^|_)(loss|train|weight|mask|ignore|skip|learn|exclude)|(train|loss|mask|weight)$")


def marks_of(fields: dict[str, Any]) -> dict[str, bool]:
    """For each mark on a turn or on a part of its content, whether it says to train."""
    marks = {}
    for key, value in fields.items():
        if value in (None, "", []) or key in SPAN_MARKS:
            continue
        flag = as_flag(value)
        if key in TURN_MARKS:
            if flag is None:
                raise BadRecord(f"its {key} is {quote(value)}. Give 1 to train it or 0 not to.")
            marks[key] = not flag if key == "masked" else flag  # torchtune's says the opposite
        elif _COULD_MARK.search(key) or (key == "label" and value is False):
            raise BadRecord(
                f"its key {quote(key)} may say what is trained, and is none that we know. "
                "Mark a turn with train: true or false, or remove the key."
            )
    if len(set(marks.values())) > 1:
        raise BadRecord(f"its marks {quote(list(marks))} contradict each other. Keep one.")
    return marks


def marked_spans(turn: dict[str, Any], length: int) -> list[Span] | None:
    """The trained spans that Axolotl's `train_detail` lists, whose ends are inclusive."""
    details = next((structured(turn[key], key) for key in SPAN_MARKS if turn.get(key)), None)
    if details is None:
        return None
    spans = []
    for detail in details if isinstance(details, list) else [details]:
        fields = detail if isinstance(detail, dict) else {}
        begin = fields.get("begin_offset")
        end = fields.get("end_offset")
        trained = as_flag(fields.get("train"))
        if not isinstance(begin, int) or not isinstance(end, int) or trained is None or not 0 <= begin <= end:
            raise BadRecord(f"its span {quote(detail)} needs a begin_offset, an end_offset and train: true or false.")
        if trained and begin < length:
            spans.append((begin, min(end + 1, length)))
    return sorted(spans)
