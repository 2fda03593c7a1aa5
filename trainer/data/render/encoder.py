"""Text to token ids, with exact borders between what is trained and what is not, for any tokenizer.

A prompt gets the tokens that it has alone, as at inference. An answer gets the tokens that it has in the joined
text, unless joining would change the prompt's. No offsets are needed, so pure-Python tokenizers work too.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from trainer.batch import IGNORED, Sample

Pieces = list[tuple[str, bool]]  # consecutive texts, and whether each is trained

# Stands inside a control token's text to keep it text. Records cannot contain it, as it is not valid Unicode.
BREAK = "\ud800"
# As a piece of its own, has what follows encoded as the start of a text, like the text after an added start token.
APART = "\ud801"

_PLANNED_PARTS = 100_000  # at a time, since a long conversation may repeat its history in each of many samples


class _Part(NamedTuple):
    text: str
    stretch: str | None  # from the last special token through `text`. After a BREAK, none can be encoded.
    trained: bool


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Captures the longest of the texts that matches."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or r"\A(?!)") + ")")


def overrides(tokenizer: PreTrainedTokenizerBase, *methods: str) -> bool:
    """Whether code from outside transformers takes the place of any of the methods."""
    return not all(getattr(tokenizer, method).__module__.startswith("transformers.") for method in methods)


def rust_backend(tokenizer: PreTrainedTokenizerBase) -> Tokenizer | None:
    """The `tokenizers` object, if it alone decides the tokens. A user's class may add steps of its own."""
    if not getattr(tokenizer, "is_fast", False) or overrides(tokenizer, "__call__", "_encode_plus"):
        return None
    backend = tokenizer.backend_tokenizer
    # Calling the tokenizer sets these anew each time, so what an earlier call left behind means nothing.
    if backend.truncation or backend.padding or backend.encode_special_tokens != tokenizer.split_special_tokens:
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = tokenizer.split_special_tokens
    return backend


def start_text(tokenizer: PreTrainedTokenizerBase) -> str:
    """The tokens that the tokenizer puts before a text."""
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    whole = tokenizer("a")["input_ids"]
    added = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
    return "".join(tokenizer.convert_ids_to_tokens(whole[:added]))


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        # Tokenizers cut the text at special tokens first, so each stretch from one to the next can be encoded
        # alone, and a system prompt that a thousand records share is encoded once.
        normalizes = not getattr(tokenizer, "is_fast", False) or tokenizer.backend_tokenizer.normalizer is not None
        self._cuts = any_of(
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special and not (token.lstrip or token.single_word or (token.normalized and normalizes))
        )

    def encode(self, texts: list[Pieces]) -> Iterator[Sample]:
        encoded: dict[str, list[int]] = {}
        plans: list[list[_Part]] = []
        planned = 0
        for number, pieces in enumerate(texts, 1):
            plans.append(self._plan(pieces))
            planned += len(plans[-1])
            if planned > _PLANNED_PARTS or number == len(texts):
                stretches = {part.stretch: None for plan in plans for part in plan if part.stretch}
                new = [stretch for stretch in stretches if stretch not in encoded]
                encoded.update(zip(new, self._ids(new), strict=True))
                yield from (self._assemble(plan, encoded) for plan in plans)
                plans = []
                planned = 0

    def encode_whole(self, texts: list[tuple[str, ...]]) -> Iterator[Sample]:
        """Texts or pairs, with the tokenizer's special tokens and token types. They have no labels yet."""
        if texts and (backend := rust_backend(self.tokenizer)):
            typed = "token_type_ids" in self.tokenizer.model_input_names
            for encoding in backend.encode_batch_fast([text if len(text) > 1 else text[0] for text in texts]):
                yield _unlabelled(encoding.ids, encoding.type_ids if typed else None)
            return
        for text in texts:
            output = self.tokenizer(*text, verbose=False)
            yield _unlabelled(output["input_ids"], output.get("token_type_ids"))

    def _plan(self, pieces: Pieces) -> list[_Part]:
        plan = []
        stretch: str | None = ""
        for text, trained in pieces:
            if not text:
                continue
            if text == APART:
                stretch = ""
                continue
            first, *rest = self._cuts.split(text)
            for after_cut, section in enumerate([first, *map(str.__add__, rest[0::2], rest[1::2])]):
                if after_cut:
                    stretch = ""
                if not section:
                    continue
                for after_break, bit in enumerate(section.split(BREAK)):
                    stretch = None if after_break or stretch is None else stretch + bit
                    if bit:
                        plan.append(_Part(bit, stretch, trained))
        return plan

    def _assemble(self, plan: list[_Part], encoded: dict[str, list[int]]) -> Sample:
        ids: list[int] = []
        spans = []
        start = 0  # of the stretch
        for text, stretch, trained in plan:
            before = len(ids)
            if stretch == text:
                start = before
                ids += encoded[text]
            elif stretch and encoded[stretch][: before - start] == ids[start:]:
                ids += encoded[stretch][before - start :]
            else:
                ids += self._continuation(text)
            if trained:
                spans.append(slice(before, len(ids)))
        input_ids = np.array(ids, np.int64)
        labels = np.full(len(ids), IGNORED)
        for span in spans:
            labels[span] = input_ids[span]
        return Sample(input_ids, labels)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if texts and (backend := rust_backend(self.tokenizer)):
            return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"] for text in texts]

    def _continuation(self, text: str) -> list[int]:
        """The text's ids as it goes on from other text, without the space that some tokenizers put first."""
        for anchor in "0\n":
            head, joined = self._ids([anchor, anchor + text])
            if joined[: len(head)] == head and len(joined) > len(head):
                return joined[len(head) :]
        return self._ids([text])[0]


def _unlabelled(ids: list[int], token_types: list[int] | None) -> Sample:
    extras = {} if token_types is None else {"token_type_ids": np.array(token_types, np.int64)}
    return Sample(np.array(ids, np.int64), np.full(len(ids), IGNORED), extras)
