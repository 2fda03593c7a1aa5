"""The few things that a record of any format becomes, and that can be tokenized."""

from dataclasses import dataclass

from trainer.batch import Sample
from trainer.data.read.messages import Chat


@dataclass
class Text:
    """Plain text, all of it trained."""

    text: str


@dataclass
class Completion:
    """A prompt and its answer, which go through no template."""

    prompt: str
    completion: str


@dataclass
class Spans:
    """Consecutive texts, and whether each is trained. Their author has written any special tokens."""

    spans: list[tuple[str, bool]]


@dataclass
class Labelled:
    content: tuple[str, ...] | Sample  # a text, two texts, or ready tokens
    label: str | tuple[str, ...]  # one, or a list of them


Item = Chat | Text | Completion | Spans | Labelled | Sample
