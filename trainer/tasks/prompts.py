"""Records as prompts: each one's last answer is cut off, or it has none."""

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from trainer.batch import IGNORED, Sample
from trainer.data.build import Render
from trainer.data.pictures.files import without_pixels
from trainer.data.pictures.processor import Processor
from trainer.data.read.answers import read_answer
from trainer.data.read.columns import Cells, Columns, Format, Formats
from trainer.data.read.formats import ANSWER_FORMATS, BESIDE_MESSAGES, BESIDE_QUESTION
from trainer.data.read.items import Completion, Item, Text
from trainer.data.read.messages import Chat
from trainer.data.read.nested import has_column
from trainer.data.read.records import BadRecord, Record, quote
from trainer.data.render.custom import custom_draft
from trainer.data.render.renderer import Renderer
from trainer.data.schema import Schema
from trainer.generate.completion import CompletionParser
from trainer.recipe import Recipe
from trainer.tasks.schemas import Preferences

# A record without an answer is rendered with this one, so that its prompt takes the very path that training's took.
NO_ANSWER = "7081923465"
_ANSWER_ROLES = ("answer", "chosen", "rejected")

_WITH_ANSWERS = replace(
    ANSWER_FORMATS,
    names=Preferences.formats.names,
    formats=(*Preferences.formats.formats, *ANSWER_FORMATS.formats),
    wanted="messages, a question, a prompt, text or input_ids",
)
_WITHOUT_ANSWERS = (
    Format(read_answer, ("messages",), ("answer", *BESIDE_MESSAGES)),
    Format(read_answer, ("question",), ("answer", *BESIDE_QUESTION)),
    Format(read_answer, ("input",), ("answer", *BESIDE_QUESTION)),
)


class Prompts(Schema):
    """For a task that trains on the model's own answers. A `Prompter` makes its samples.

    Args:
        formats: Those of records with an answer.
        open_ended: A conversation that ends with a question asks that question, and not the last answered one.
        to_last_call: A conversation is cut after its last tool call, if it has one.
    """

    train_on = "last"

    def __init__(self, formats: Formats = _WITH_ANSWERS, open_ended: bool = True, to_last_call: bool = False) -> None:
        self.open_ended = open_ended
        self.to_last_call = to_last_call
        entries = (*formats.formats, *_WITHOUT_ANSWERS) if open_ended else formats.formats
        wrapped = tuple(replace(entry, read=partial(self._read, entry.read)) for entry in entries)
        self.formats = replace(formats, formats=wrapped)

    def extras(self, cells: Cells, columns: Columns) -> dict[str, Any]:
        extras = {} if self.open_ended else super().extras(cells, columns)
        (item,) = columns.format.read(cells, columns)
        answers = [turn for turn in item.messages if turn["role"] == "assistant"] if isinstance(item, Chat) else []
        if answers and "tool_calls" in answers[-1]:
            functions = [call["function"] for call in answers[-1]["tool_calls"]]
            extras["calls"] = json.dumps([[entry["name"], entry["arguments"]] for entry in functions], default=str)
        return extras

    def truncate(self, samples: list[Sample], limit: int, special_tokens: Sequence[int]) -> list[Sample]:
        return []  # part of a prompt asks something else

    def _read(self, read: Callable[[Cells, Columns], list[Item]], cells: Cells, columns: Columns) -> list[Item]:
        """Of a preference, the chosen answer."""
        answer = cells.get("answer")
        if self.open_ended and (answer is None or (isinstance(answer, str) and not answer.strip())):
            cells = cells | {"answer": NO_ANSWER}
        item = read(cells, columns)[0]
        if isinstance(item, Text):
            return [Completion(item.text, NO_ANSWER)]
        if isinstance(item, Chat):
            item.trained_spans.clear()
            item.trained_prompts = False
            if self.open_ended:
                item.untrained_turns.clear()
            calling = [turn for turn, message in enumerate(item.messages) if "tool_calls" in message]
            calling = [turn for turn in calling if turn >= item.start and turn not in item.untrained_turns]
            if self.to_last_call and calling:
                del item.messages[calling[-1] + 1 :]
        return [item]


class _Unanswered(dict):
    """For a user's `render`, which reads an answer from a column that only it knows."""

    def __missing__(self, key: str) -> str:
        return NO_ANSWER


class Prompter:
    """Renders a record as its prompt and the token that would end the answer. `question_of` reads such a sample."""

    def __init__(
        self,
        recipe: Recipe,
        tokenizer: PreTrainedTokenizerBase,
        schema: Prompts,
        render: Render | None = None,
        group_size: int = 1,
        processor: Processor | None = None,
    ) -> None:
        """`render` is a user's, which gives `group_size` samples for an answer."""
        self._recipe = recipe
        self._tokenizer = tokenizer
        self._schema = schema
        self._render = render
        self._group_size = group_size
        self._processor = processor
        self.added_tokens = set(tokenizer.added_tokens_decoder)  # only those end an answer
        self._parser = CompletionParser(tokenizer)
        self._renderer = cache(self._renderer_for)

    def __call__(self, record: Record) -> list[Sample]:
        samples = self._own(record) if self._render else self._renderer(self._absent(record))(record)
        if not samples:
            return []
        sample = samples[-1]
        extras = {name: value for name, value in sample.extras.items() if name not in sample.token_extras}
        extras["record"] = json.dumps(without_pixels(record), default=str)
        trained = np.flatnonzero(self._schema.target_mask(sample))
        if len(trained) and (sample.labels == IGNORED).any():
            answer = np.split(trained, np.flatnonzero(np.diff(trained) > 1) + 1)[-1]
            prompt = sample.input_ids[: answer[0]]
            stop = int(sample.input_ids[answer[-1]])
            extras |= self._build_reference_extras(sample.input_ids[answer], has_stop_token=stop in self.added_tokens)
        else:  # tokens without a mask
            prompt = sample.input_ids
            stop = self._tokenizer.eos_token_id or 0
        if self._render and NO_ANSWER in self._tokenizer.decode(prompt.tolist()):
            raise BadRecord(f"render() reads the prompt from a column that is not among {quote(list(record))}. Add it.")
        labels = np.append(np.full(len(prompt), IGNORED), stop)
        return [Sample(np.append(prompt, stop), labels, extras, pictures=sample.take(slice(len(prompt))).pictures)]

    def _build_reference_extras(self, tokens: np.ndarray, has_stop_token: bool) -> dict[str, str]:
        """A run's data digest covers `reference`, which has no special tokens, and omits `raw_reference`."""
        content_tokens = tokens[:-1] if has_stop_token else tokens
        reference = self._tokenizer.decode(content_tokens.tolist(), skip_special_tokens=True)
        if NO_ANSWER in reference.replace(" ", ""):
            return {}
        raw_reference = self._parser.decode_tokens(tokens, has_stop_token)
        return {"reference": reference} | ({} if raw_reference == reference else {"raw_reference": raw_reference})

    def _absent(self, record: Record) -> tuple[str, ...]:
        """The names that data.columns maps to an answer's column which this record does not have."""
        mapping = self._recipe.data.columns
        if not mapping or not self._schema.open_ended:
            return ()
        names = (name for role in _ANSWER_ROLES for name in self._schema.formats.names.get(role, ()))
        return tuple(name for name in names if name in mapping and not has_column(record, mapping[name]))

    def _renderer_for(self, absent: tuple[str, ...]) -> Renderer:
        mapping = (self._recipe.data.columns or {}) | dict.fromkeys(absent, "")
        recipe = replace(self._recipe, data=replace(self._recipe.data, columns=mapping))
        return Renderer(recipe, self._tokenizer, self._schema, processor=self._processor)

    def _own(self, record: Record) -> list[Sample]:
        assert self._render
        if not self._schema.open_ended:
            rendered = self._render(copy.deepcopy(record))
        else:
            try:
                rendered = self._render(_Unanswered(copy.deepcopy(record)))
            except BadRecord:  # it may have passed the record on to the built-in rendering
                rendered = self._render(_Unanswered({"completion": NO_ANSWER} | copy.deepcopy(record)))
        parts = custom_draft(rendered, self._group_size, needs_labels=False).parts
        return [part for part in parts[:: self._group_size] if isinstance(part, Sample)]
