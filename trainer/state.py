"""What the loop hands to checkpoints and reports. They never see the `Trainer`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from accelerate import Accelerator
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from trainer.batch import Sample
from trainer.data.batching.order import Order
from trainer.data.pictures.processor import Processor
from trainer.data.prepare import Data
from trainer.engine.engine import Engine
from trainer.generate.local import LocalSampler
from trainer.generate.question import Question
from trainer.model.adapter import SavedAdapter
from trainer.optim.update import Update
from trainer.parallel.mesh import Mesh
from trainer.recipe import Recipe
from trainer.tasks.task import Task


@dataclass(frozen=True)
class Job:
    """All that is known before the weights load."""

    recipe: Recipe
    task: Task
    accelerator: Accelerator
    mesh: Mesh
    config: PretrainedConfig
    tokenizer: PreTrainedTokenizerBase
    processor: Processor | None  # if the data has pictures
    data: Data
    order: Order
    adapter: SavedAdapter | None  # that the run continues
    ready_model: PreTrainedModel | None  # as it was passed in
    own_build: bool  # a subclass builds the model
    best_by: str  # the metric that the best checkpoint and early stopping follow
    scoring: list[Any]  # the settings that an evaluation depends on, beyond its data
    trains_on_answers: bool  # so the settings of generation decide what is trained
    scorer_version: int  # 0 if no completions are scored
    hooks: dict[str, Callable[..., Any]] = field(default_factory=dict)  # the user-defined ones that run in the loop


@dataclass(frozen=True)
class Training:
    """What trains."""

    model: PreTrainedModel
    engine: Engine
    update: Update
    sampler: LocalSampler


@dataclass(frozen=True)
class Cases:
    """An evaluation by one metric, record by record."""

    metric: str = "eval_loss"
    records: Sequence[Sample | Question] = ()
    values: Sequence[float] = ()
    answers: Sequence[str] = ()  # if they were generated


@dataclass
class Evaluation:
    metrics: dict[str, Any] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    losses: Cases = Cases()  # each record's mean token loss
    cases: Cases = Cases()  # by the most telling metric
    review: dict[str, Any] | None = None  # the task's

    def add(
        self, metrics: Mapping[str, float], intervals: Mapping[str, tuple[float, float] | None] | None = None
    ) -> None:
        self.metrics |= {f"eval_{name}": value for name, value in metrics.items()}
        self.intervals |= {f"eval_{name}": interval for name, interval in (intervals or {}).items() if interval}


class Best(NamedTuple):
    step: int
    value: float


@dataclass
class History:
    """What a run is and how far it has come. Every checkpoint holds one, as JSON.

    Attributes:
        id: Names the run, for trackers too.
        recipe: The resolved recipe, by section.
        model: A fingerprint of the starting model.
        data: For each training source, a hash of its tokens and labels.
        eval_data: The same, for all evaluation data.
        steps: The steps that the schedule spans.
        stopped: A hook or `train.patience` ended the run at `step`.
        latest: The last value of each metric.
        evals: [step, value] of `best_by` at each evaluation where it was finite.
        since_best: Evaluations since the best one.
        tokens: Totals of real, trained, computed and padding tokens.
        worst: The evaluation samples with the highest loss.
        examples: Evaluation prompts, with their answers before and after.
        before: The starting model's metrics and intervals, and its value and answer for each record.
        intervals: Of the last evaluation's metrics.
        worse: The records that lost most since the start, with the count of all that lost and that gained.
        review: What the task says of the last evaluation.
        teacher: A fingerprint of `distill.teacher`; None if there is none, or if it was not stored.
        hook_code: A fingerprint of the user-defined code that scores depend on; None if it was not stored.
        extensions: [step, steps] at each point where the run grew; None for a run whose schedule ignores them.
        zero_gradient_steps: Steps that should have had a gradient and had none; None once a step has had one.
        evaluation_pending: The evaluation that is due at `step` has not completed.
        scorer_version: Of the code that scored the evaluations' completions; 0 if none did, or if it was not stored.
        best_final_step: The earlier step that `final/` holds after early stopping. In the `run.json` of a finished
            run, the fields that describe the last evaluation then describe that step.
    """

    id: str
    recipe: dict[str, Any]
    model: str
    data: dict[str, str]
    eval_data: str
    steps: int
    step: int = 0
    stopped: bool = False
    latest: dict[str, Any] = field(default_factory=dict)
    evals: list[list[Any]] = field(default_factory=list)
    since_best: int = 0
    tokens: dict[str, int] = field(default_factory=dict)
    worst: list[dict[str, Any]] = field(default_factory=list)
    examples: list[dict[str, str]] = field(default_factory=list)
    best_by: str = "eval_loss"
    lower_is_better: bool = True
    trains_on_answers: bool = False
    before: dict[str, Any] = field(default_factory=dict)
    intervals: dict[str, list[float]] = field(default_factory=dict)
    worse: dict[str, Any] = field(default_factory=dict)
    review: dict[str, Any] | None = None
    teacher: str | None = None
    hook_code: str | None = None
    extensions: list[list[int]] | None = None
    zero_gradient_steps: int | None = None
    evaluation_pending: bool = False
    scorer_version: int = 0
    best_final_step: int | None = None

    @property
    def final_step(self) -> int:
        """The step that `final/` holds, if the run ends at `step`."""
        return self.best_final_step or self.step

    @property
    def best(self) -> Best | None:
        """The earliest evaluation with the best value."""
        choose = min if self.lower_is_better else max
        return choose((Best(*entry) for entry in self.evals), key=lambda entry: entry.value, default=None)

    @property
    def is_best(self) -> bool:
        """Whether the present step has the best evaluation."""
        return self.best is not None and self.best.step == self.step

    @property
    def scores(self) -> dict[str, Any]:
        """The metrics of an evaluation at the present step."""
        if not any(step == self.step for step, _ in self.evals):
            return {}
        return {name: value for name, value in self.latest.items() if name.startswith("eval_")}

    @property
    def settings(self) -> dict[str, Any]:
        """The recipe by dotted name."""
        return _flat(self.recipe)

    def clear_scores(self) -> None:
        """Forgets the baseline and the last evaluation."""
        self.latest = {name: value for name, value in self.latest.items() if not name.startswith("eval_")}
        self.before = {}
        self.intervals = {}
        self.worst = []
        self.worse = {}
        self.review = None

    def ends(self, steps: int) -> bool:
        """Whether a command that asks for `steps` has nothing left to train."""
        return self.step >= steps or (self.stopped and steps == self.steps)


def lower_is_better(task: Task, metric: str) -> bool:
    """A metric that the task does not know is judged by the end of its name, as in `eval_chosen_loss`."""
    name = metric.partition("/")[0]
    return name.endswith(tuple(f"_{ending}" for ending in task.lower_is_better))


def _flat(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
