"""What preparing a source found, kept, cut and left out, and how that reads."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainer.data.read.records import Place

LISTED = 1000  # notes and bad records whose messages are kept
_LOSSES = ("truncated", "dropped")  # how a note about lost data starts


@dataclass
class Counts:
    """`truncated`, `split`, `dropped` and `skipped` count records. `cut_tokens` are those lost to the length limit."""

    records: int = 0
    samples: int = 0
    tokens: int = 0
    target_tokens: int = 0
    truncated: int = 0
    split: int = 0
    dropped: int = 0
    skipped: int = 0
    cut_tokens: int = 0
    pictures: int = 0
    picture_tokens: int = 0


@dataclass
class Tally:
    name: str
    evaluation: bool
    files: list[str] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    formats: dict[str, int] = field(default_factory=dict)
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)  # text -> (records, the first one's place)
    bad: list[str] = field(default_factory=list)

    def note(self, text: str, place: Place | str = "") -> None:
        if text in self.notes or len(self.notes) < LISTED or text.startswith(_LOSSES):
            count, first = self.notes.get(text) or (0, str(place))
            self.notes[text] = (count + 1, first)

    def skip(self, problem: str) -> None:
        self.counts.skipped += 1
        if len(self.bad) < LISTED:
            self.bad.append(problem)

    def lines(self, most: int) -> Iterator[str]:
        """The source in a line, then its files, its notes and its bad records, up to `most` of each."""
        counts = self.counts
        formats = ", ".join(sorted(self.formats, key=self.formats.__getitem__, reverse=True))
        yield (
            f"{'Evaluation' if self.evaluation else 'Training'} data {self.name} ({formats}): "
            f"{amount(counts.records, 'record')}, {amount(counts.samples, 'sample')}, "
            f"{amount(counts.tokens, 'token')}, {amount(counts.target_tokens, 'target')}"
        )
        if counts.pictures:
            yield f"  {amount(counts.pictures, 'picture')}, which take {counts.picture_tokens:,} of the tokens"
        if self.files and self.files != [os.path.expanduser(self.name)]:
            folder = os.path.join(os.path.expanduser(self.name), "")
            names = [file.removeprefix(folder) for file in self.files]
            yield f"  read {amount(len(names), 'file')}: {listing(names, most)}"
        # What was lost comes first, so that no other note can crowd it out.
        notes = sorted(self.notes, key=lambda text: not text.startswith(_LOSSES))
        for text in notes[:most]:
            count, place = self.notes[text]
            if place and (count < counts.records or text.startswith(_LOSSES)):
                yield f"  {amount(count, 'record')} (first at {place}): {text}"
            else:
                yield f"  {text}"
        if len(notes) > most:
            yield f"  and {amount(len(notes) - most, 'more note')}"
        if counts.cut_tokens:
            yield f"  {amount(counts.cut_tokens, 'token')} lost to the length limit"
        if counts.skipped:
            shown = f", of which the first {most}" if counts.skipped > most else ""
            yield f"  {amount(counts.skipped, 'bad record')} skipped{shown}:"
            yield from (f"    {problem}" for problem in self.bad[:most])


def amount(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listing(names: list[str], most: int) -> str:
    more = f", and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
