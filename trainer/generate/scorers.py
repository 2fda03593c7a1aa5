"""What an answer is worth: by `train.score`, or by a subclass's `score` hook."""

import copy
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from trainer.console import printable
from trainer.errors import UserError
from trainer.generate.calls import same_calls
from trainer.generate.completion import CompletionParser, ParsedCompletion
from trainer.generate.final_answer import has_final_answer, match_final_answer
from trainer.generate.question import Question
from trainer.recipe import require

SCORER_VERSION = 1  # increment it when a completion's score changes, so that stored runs score their baseline again

ScoreHook = Callable[[str, dict[str, Any]], Any]


def match_exact(completion: ParsedCompletion, reference: ParsedCompletion) -> bool:
    return completion.strip() == reference.strip()


def match_tool_calls(completion: ParsedCompletion, reference: ParsedCompletion) -> bool:
    """Where the record calls no tool, neither may the completion."""
    return same_calls(completion.tool_calls, reference.tool_calls)


SCORERS: dict[str, Callable[[ParsedCompletion, ParsedCompletion], bool]] = {
    "exact": match_exact,
    "number": match_final_answer,
    "tool_call": match_tool_calls,
}


@dataclass(frozen=True)
class Scorer:
    kind: str | None  # train.score
    hook: ScoreHook | None = None  # replaces it
    parser: CompletionParser = field(default_factory=CompletionParser)

    def __bool__(self) -> bool:
        return bool(self.kind or self.hook)

    def __call__(self, answer: str, question: Question) -> dict[str, float]:
        """The "score", and any parts that the hook names. Unless it names the score too, that is their sum."""
        completion = answer if isinstance(answer, ParsedCompletion) else self._parse_text(answer, question)
        if self.hook is None:
            return {"score": float(self._match_reference(completion, question))}
        try:
            returned = self.hook(completion, copy.deepcopy(question.record))
        except SystemExit as error:
            raise UserError(
                printable(
                    f"{question.source}: score() called sys.exit({error.code!r}) on the completion "
                    f"{reprlib.repr(completion.text)}. Return a number; run generated code in a subprocess."
                )
            ) from error
        except Exception as error:
            note = f"The record is at {question.source}, and the answer {reprlib.repr(completion.text)}."
            error.add_note(printable(note))
            raise
        parts = returned if isinstance(returned, Mapping) and returned else {"score": returned}
        values = {str(name): _finite(value) for name, value in parts.items()}
        problem = f"{question.source}: score() returned {reprlib.repr(returned)}"
        require(not any(map(math.isnan, values.values())), f"{problem}. Return a finite number, or a dict of them.")
        return {"score": sum(values.values())} | values

    def check(self, questions: Iterable[Question]) -> None:
        """Refuses data that `train.score` cannot judge."""
        if self.hook or not self.kind:
            return
        hint = "Choose another train.score, or override score(answer, record)."
        has_calls = False
        for question in questions:
            problem = f"{question.source}: train.score {self.kind} needs"
            require(question.reference is not None, f"{problem} the record's answer, and it has none. Add one.")
            reference = self._parse_text(question.reference or "", question)
            require(
                not reference.has_unfinished_reasoning,
                f"{problem} content, and the answer {reprlib.repr(reference.text)} ends inside its reasoning. "
                "Close the reasoning that the answer or its prompt opens.",
            )
            if self.kind == "number" and not has_final_answer(reference):
                expected = "a number in the answer, or a LaTeX expression that can be parsed"
                raise UserError(f"{problem} {expected}, and the answer is {reprlib.repr(str(reference))}. {hint}")
            has_calls |= bool(question.calls or reference.tool_calls)
        require(has_calls or self.kind != "tool_call", f"train.score is tool_call, but no answer calls a tool. {hint}")

    def _parse_text(self, text: str, question: Question) -> ParsedCompletion:
        return self.parser.parse_text(text, question.prompt, question.tool_names)

    def _match_reference(self, completion: ParsedCompletion, question: Question) -> bool:
        if completion.has_unfinished_reasoning:
            return False
        reference = self._parse_text(question.reference or "", question)
        parsed_names = [name for name, _ in reference.tool_calls]
        if self.kind == "tool_call" and question.calls and parsed_names != question.tool_names:
            return completion.split() == reference.split()  # the template's call syntax cannot be parsed
        return SCORERS[str(self.kind)](completion, reference)


def _finite(value: Any) -> float:
    """NaN for anything but a finite number, as Python, NumPy or torch spell it."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    return float(value) if isinstance(value, Real) and math.isfinite(value) else math.nan
