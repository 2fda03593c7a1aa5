"""What a task has to say about an evaluation, beyond its metrics. All of it is plain data, to be kept as JSON."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str | int | float]]
    note: str = ""


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    counts: list[list[float]]  # [true class][predicted class]
    note: str = ""


@dataclass(frozen=True)
class Review:
    tables: list[Table] = field(default_factory=list)
    confusion: Confusion | None = None
    remarks: list[str] = field(default_factory=list)  # sentences for the end of a run
