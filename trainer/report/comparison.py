"""The trained model beside the starting one: metric by metric, and record by record."""

import math
from typing import Any, NamedTuple

import numpy as np

from trainer.batch import Sample
from trainer.console import say
from trainer.engine.engine import Engine
from trainer.report import examples
from trainer.report.metrics import plain
from trainer.report.progress import shown
from trainer.state import Cases, Evaluation, History, Job, lower_is_better

FOLLOWED = 5000  # records, evenly spread; every checkpoint holds their starting values
ANSWER_CHARACTERS = 200
WORSE = 20
NOISE = 1e-4  # a change in a record's value below this may be rounding


class Side(NamedTuple):
    value: str
    interval: str


class Row(NamedTuple):
    name: str
    before: Side
    after: Side


def _followed(cases: Cases) -> range:
    return range(0, len(cases.values), max(-(-len(cases.values) // FOLLOWED), 1))


def baseline(found: Evaluation) -> dict[str, Any]:
    """What a run keeps of its starting model's evaluation."""
    cases = found.cases
    answers = [cases.answers[index] for index in _followed(cases)] if cases.answers else []
    kept = {
        "metrics": found.metrics,
        "intervals": found.intervals,
        "values": [round(cases.values[index], 6) for index in _followed(cases)],
        "answers": [examples.clipped(answer, most=ANSWER_CHARACTERS) for answer in answers],
    }
    return plain(kept)


def worse(job: Job, engine: Engine, before: dict[str, Any], cases: Cases) -> dict[str, Any]:
    """All ranks call this."""
    followed = _followed(cases)
    by_chance = getattr(job.task, "new_head", False)  # whatever a random head got right
    if by_chance or not followed or len(before.get("values", ())) != len(followed):
        return {}
    gains = np.array(cases.values)[followed] - np.array(before["values"], float)
    if lower_is_better(job.task, cases.metric):
        gains = -gains
    places = [place for place in np.argsort(gains, kind="stable")[:WORSE] if gains[place] < -NOISE]
    records = [cases.records[followed[place]] for place in places]
    rows = []
    for place, record in zip(places, records, strict=True):
        row = {"was": before["values"][place], "now": cases.values[followed[place]], **examples.as_text(job, record)}
        if cases.answers:
            row["before"] = before["answers"][place]
            row["after"] = examples.clipped(cases.answers[followed[place]])
        rows.append(row)
    samples = [record for record in records if isinstance(record, Sample)]
    if samples and not job.task.head.predicts_next:
        for row, answer in zip(rows, examples.predicted(job, engine, samples), strict=True):
            row["after"] = answer
    found = {
        "metric": cases.metric.removeprefix("eval_"),
        "compared": len(followed),
        "lost": (gains < -NOISE).sum(),
        "gained": (gains > NOISE).sum(),
        "rows": rows,
    }
    return plain(found)


def side(metrics: dict[str, Any], intervals: dict[str, Any], name: str) -> Side:
    if name not in metrics:
        return Side("", "")
    ends = intervals.get(name) or [None]
    if None in ends or math.isclose(*ends):  # records that all agree say nothing of how far others could differ
        return Side(shown(metrics[name]), "")
    return Side(shown(metrics[name]), " to ".join(f"{end:.4g}" for end in ends))


def compared(history: History) -> list[Row]:
    before = history.before.get("metrics", {})
    names = [name for name in before | history.latest if name.startswith("eval_")]
    kind = history.settings.get("train.score")
    return [
        Row(
            name=f"score ({kind})" if name == "eval_score" and kind else name.removeprefix("eval_"),
            before=side(before, history.before.get("intervals", {}), name),
            after=side(history.latest, history.intervals, name),
        )
        for name in names
    ]


def print_comparison(history: History) -> None:
    if rows := compared(history):
        lines = [("", "before", "after (with 95% intervals)")]
        lines += [(row.name, with_interval(row.before), with_interval(row.after)) for row in rows]
        name_width = max(len(name) for name, _, _ in lines)
        before_width = max(len(before) for _, before, _ in lines)
        say("")
        for name, before, after in lines:
            say(f"{name:<{name_width}}   {before:<{before_width}}   {after}")
    for remark in history.review["remarks"] if history.review else ():
        say(remark)


def with_interval(entry: Side) -> str:
    return f"{entry.value} ({entry.interval})" if entry.interval else entry.value
