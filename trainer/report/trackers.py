"""TensorBoard, Weights & Biases and MLflow, as trackers of the run's `Accelerator`."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import Accelerator, tracking

from trainer.console import say
from trainer.errors import UserError, first_line
from trainer.recipe import require
from trainer.state import History

MLFLOW_MAX_NAME_LENGTH = 250


def require_installed(names: Sequence[str]) -> None:
    for name in names:
        require(find_spec(name), f"log.trackers {name} is not installed: install packtune with its [{name}] extra.")


class Trackers:
    """Each tracker is called on its own, so that one which fails takes neither the others nor the run with it."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator

    def start(self, names: Sequence[str], folder: Path, history: History, mlflow_run: str | None) -> str | None:
        """A resumed run goes on in the tracker's same run. MLflow names its own, so that id is taken and returned."""
        settings = {
            key: value if isinstance(value, int | float) else str(value) for key, value in history.settings.items()
        }
        for name in dict.fromkeys(names):
            # TensorBoard would show the recipe twice, and MLflow refuses to change it.
            has_settings = history.step and (name == "tensorboard" or (name == "mlflow" and mlflow_run))
            try:
                tracker = _tracker(name, folder, history, mlflow_run)
                tracker.start()
                self.accelerator.trackers.append(tracker)
                if not has_settings:
                    tracker.store_init_configuration(settings)
            except Exception as error:  # each client has its own kinds
                problem = f"log.trackers {name} did not start: {first_line(error)}"
                raise UserError(f"{problem}. Set it up, or drop it.") from error
            if name == "mlflow":
                mlflow_run = tracker.tracker.info.run_id
        return mlflow_run

    def log(self, metrics: dict[str, Any]) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float) and name != "step"}
        self._each(lambda tracker: tracker.log(_format_metrics(tracker.name, numbers), step=metrics["step"]))

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the run, if anything. `Accelerator.end_training` would end the process group too."""
        self._each(lambda tracker: _finish_tracker(tracker, error))
        self.accelerator.trackers.clear()

    def _each(self, call: Callable[[tracking.GeneralTracker], None]) -> None:
        for tracker in list(self.accelerator.trackers):
            try:
                call(tracker)
            except Exception as error:  # a server that is down is no reason to lose a run
                self.accelerator.trackers.remove(tracker)
                say(f"Going on without {tracker.name}, which failed: {error}")


def _format_metrics(tracker_name: str, numbers: dict[str, float]) -> dict[str, float]:
    if tracker_name != "mlflow":
        return numbers
    return {_to_mlflow_name(name): float(value) for name, value in numbers.items()}


def _to_mlflow_name(name: str) -> str:
    """MLflow treats a name as a relative path, so `eval_loss/FILE` is invalid, or collides with `eval_loss`."""
    name = re.sub(r"[^\w.\- ]|^\.|[. ]$", "_", name)
    if len(name) <= MLFLOW_MAX_NAME_LENGTH:
        return name
    suffix = "_" + hashlib.sha256(name.encode()).hexdigest()[:8]
    return name[: MLFLOW_MAX_NAME_LENGTH - len(suffix)] + suffix


def _finish_tracker(tracker: tracking.GeneralTracker, error: BaseException | None) -> None:
    """Accelerate's `finish` always reports success."""
    if error and tracker.name == "mlflow":
        import mlflow

        mlflow.end_run("FAILED" if isinstance(error, Exception) else "KILLED")
    elif error and tracker.name == "wandb":
        tracker.tracker.finish(exit_code=1)
    else:
        tracker.finish()


def _tracker(name: str, folder: Path, history: History, mlflow_run: str | None) -> tracking.GeneralTracker:
    title = folder.resolve().name
    if name == "tensorboard":
        return tracking.TensorBoardTracker("tensorboard", folder, purge_step=history.step + 1)
    if name == "mlflow":
        return tracking.MLflowTracker("packtune", run_id=mlflow_run, run_name=title)
    return tracking.WandBTracker(
        os.environ.get("WANDB_PROJECT", "packtune"),
        id=os.environ.get("WANDB_RUN_ID", history.id),
        name=os.environ.get("WANDB_NAME", title),
        dir=str(folder),
        resume="allow",
    )
