"""The cards that can be pretended."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    gib: float  # free once a process has started
    tflops: float  # of a large half-precision product
    processors: int


CARDS = {
    card.name: card
    for card in (
        Card("T4", (7, 5), gib=14.5, tflops=40, processors=40),
        Card("4090", (8, 9), gib=23.1, tflops=160, processors=128),
        Card("A100", (8, 0), gib=39.0, tflops=260, processors=108),
        Card("H100", (9, 0), gib=78.6, tflops=700, processors=132),
    )
}
