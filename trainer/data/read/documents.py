"""A text file as one document, read in passages so that it need not fit in memory."""

import re
from collections.abc import Iterator
from typing import IO

from trainer.data.read.records import Passage

PASSAGE = 1 << 18  # characters
_SEARCHED = 2000
# Where no tokenizer joins two characters: before a space between words, or else at the start of a line.
_BORDERS = (re.compile(r"(?<=\w)(?= \w)"), re.compile(r"(?<=\S\n)(?=\w)"))


def word_border(text: str, end: int) -> int:
    """A place shortly before `end` at which the text has the same tokens whether it is cut or not."""
    for border in _BORDERS:
        if found := [match.start() for match in border.finditer(text, max(end - _SEARCHED, 0), end + 2)]:
            return found[-1]
    return end


def read_document(file: IO[str]) -> Iterator[tuple[int, Passage]]:
    """Passages with the lines where they start. The blank space that ends the file is left off."""
    line = 1
    first = True
    text = file.read(PASSAGE)
    while more := file.read(PASSAGE):
        border = word_border(text, len(text))
        if more.strip() and text[:border].strip():
            yield line, Passage(text[:border], first, last=False)
            line += text.count("\n", 0, border)
            first = False
            text = text[border:]
        text += more
    if text.strip():
        yield line, Passage(text.rstrip(), first, last=True)
