"""One `Task` for each objective. No other package asks which is running."""

from trainer.errors import UserError
from trainer.tasks.classify import Classify
from trainer.tasks.distill import Distill
from trainer.tasks.dpo import Dpo
from trainer.tasks.grpo import Grpo
from trainer.tasks.regress import Regress
from trainer.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (Task, Dpo, Classify, Regress, Grpo, Distill)}


def find_task(name: str, own: type[Task] | None = None) -> type[Task]:
    """The task that a recipe names. `own` is the one that a subclass of `Trainer` brings."""
    if own is None and name not in TASKS:
        raise UserError(f"task is {name!r}; choose from {', '.join(TASKS)}, or run the recipe file that defines it.")
    if own is not None and own.name != name:
        raise UserError(f"This trainer does not do {name}; set task to {own.name}.")
    return own or TASKS[name]
