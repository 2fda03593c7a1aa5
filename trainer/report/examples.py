"""Evaluation samples as text: those with the highest loss, and a few that the model answers."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from trainer.batch import Picture, Sample, distinct_ids
from trainer.console import say
from trainer.data.pictures.show import spelled, thumbnail
from trainer.engine.engine import Engine
from trainer.errors import UserError, first_line
from trainer.generate.completion import CompletionParser, ParsedCompletion
from trainer.generate.question import Question, get_reference
from trainer.generate.sampler import Request
from trainer.report.metrics import plain
from trainer.report.progress import shown
from trainer.state import Cases, Job, Training

WORST = 10
PROMPT_TOKENS = 1024
ANSWER_TOKENS = 64
CANDIDATES = 200  # samples searched for prompts that are short enough
CHARACTERS = 600
THUMBNAILS = 4  # of a record
MARK = "0123456789"


def worst(job: Job, losses: Cases) -> list[dict[str, Any]]:
    values = np.nan_to_num(losses.values, nan=np.inf, posinf=np.inf)
    highest = np.argsort(-values, kind="stable")[:WORST]
    return plain([{"loss": values[index], **as_text(job, losses.records[index])} for index in highest])


def answered(job: Job, training: Training, when: str, known: list[dict[str, str]]) -> list[dict[str, str]]:
    """The examples, with the model's answers under `when`, and what is `known` of them. All ranks call this."""
    samples = _chosen(job)
    if not samples:
        return []
    examples = [as_text(job, sample) for sample in samples]
    earlier = {_identity(example): example for example in known}
    examples = [earlier.get(_identity(example), {}) | example for example in examples]
    try:
        generates = job.task.head.predicts_next
        answers = _generated(job, training, samples) if generates else predicted(job, training.engine, samples)
        for example, answer in zip(examples, answers, strict=True):
            example[when] = answer
    except Exception as error:  # a sample of the output is no reason to lose a run
        say(f"The example prompts were not answered: {first_line(error)}")
    return examples


def _identity(example: dict[str, Any]) -> tuple[str, ...]:
    return example["prompt"], example["expected"], *example.get("pictures", ())


def predicted(job: Job, engine: Engine, samples: list[Sample]) -> list[str]:
    """For a head that generates no text."""
    predictions = [fields["prediction"] for fields in job.task.answers(engine, samples)]
    return [", ".join(value) if isinstance(value, list) else shown(value) for value in predictions]


def print_examples(examples: list[dict[str, str]]) -> None:
    for example in examples:
        if "after" not in example:
            continue
        say("")
        for part in ("prompt", "expected", "before", "after"):
            if part in example:
                text = clipped(" ".join(example[part].split()), keep_end=part == "prompt", most=CHARACTERS // 2)
                say(f"{part.capitalize() + ':':<10}{text}")


def _chosen(job: Job) -> list[Sample]:
    """Spread over the evaluation data."""
    wanted = job.recipe.log.examples
    if not wanted:
        return []
    group_size = job.task.schema.group_size
    by_prompt: dict[tuple[int, ...], Sample] = {}
    for held in job.data.evals.values():
        stride = group_size * max(len(held) // group_size // CANDIDATES, 1)
        for index in range(0, len(held), stride):
            sample = held[index]
            prompt, pictures, _ = _parts(job, sample)
            if len(prompt) - sum(picture.tokens for picture in pictures) <= PROMPT_TOKENS:
                by_prompt.setdefault(tuple(distinct_ids(prompt, pictures).tolist()), sample)
    samples = list(by_prompt.values())
    return samples[:: max(len(samples) // wanted, 1)][:wanted]


class _Parts(NamedTuple):
    prompt: np.ndarray
    pictures: tuple[Picture, ...]  # in the prompt
    expected: str


def _parts(job: Job, record: Sample | Question) -> _Parts:
    if isinstance(record, Question):
        return _Parts(record.prompt, record.pictures, record.reference or "")
    view = job.task.show(record, job.data.classes)
    has_stop_token = bool(view.answer) and view.answer[-1] in (*job.data.stop_tokens, job.tokenizer.eos_token_id)
    answer = view.label or job.tokenizer.decode(view.answer[:-1] if has_stop_token else view.answer)
    pictures = tuple(picture for picture in record.pictures if picture.end <= len(view.prompt))
    expected = (get_reference(record) or answer) if job.trains_on_answers else answer
    return _Parts(np.array(view.prompt), pictures, expected)


def as_text(job: Job, record: Sample | Question) -> dict[str, Any]:
    tokenizer = job.tokenizer
    prompt_ids, pictures, expected = _parts(job, record)

    def decode(ids: np.ndarray) -> str:
        return tokenizer.decode(ids.tolist(), skip_special_tokens=True)

    prompt = spelled(prompt_ids, pictures, decode, lambda _: "[picture] ")
    with suppress(Exception):  # no template, or one that refuses this conversation
        frame = tokenizer.apply_chat_template(
            [{"role": "user", "content": MARK}], add_generation_prompt=True, return_dict=False
        )
        opening, closing = tokenizer.decode(frame, skip_special_tokens=True).split(MARK)
        prompt = prompt.removeprefix(opening).removesuffix(closing)
        prompt = prompt.removeprefix(opening.rstrip()) if pictures else prompt  # no space is written before a picture
    if job.task.head.predicts_next:
        expected = _format_completion(CompletionParser(tokenizer).parse_text(expected, prompt_ids))
    texts = {"source": record.source, "prompt": clipped(prompt, keep_end=True), "expected": clipped(expected)}
    with suppress(UserError):  # a picture that has gone is no reason to lose a run
        if pictures:
            return texts | {"pictures": list(map(thumbnail, pictures[:THUMBNAILS]))}
    return texts


def clipped(text: str, keep_end: bool = False, most: int = CHARACTERS) -> str:
    if len(text) <= most:
        return text
    return "…" + text[-most:] if keep_end else text[:most] + "…"


def _generated(job: Job, training: Training, samples: list[Sample]) -> list[str]:
    most = min(ANSWER_TOKENS, job.recipe.generate.max_tokens)
    if not job.trains_on_answers:
        most = min(most, 16 + 2 * max(len(job.task.show(sample, job.data.classes).answer) for sample in samples))
    asked = [_parts(job, sample) for sample in samples]
    answers = training.sampler([Request(parts.prompt, most, pictures=parts.pictures) for parts in asked])
    parser = CompletionParser(job.tokenizer)
    return [
        _format_completion(parser.parse_tokens(answer, parts.prompt)) + ("" if answer.stopped else "…")
        for answer, parts in zip(answers, asked, strict=True)
    ]


def _format_completion(completion: ParsedCompletion) -> str:
    return f"(reasoning) {completion.reasoning}" if completion.has_unfinished_reasoning else str(completion)
