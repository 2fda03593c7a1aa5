"""What a run does before its weights load: it takes its folder, and learns where it goes on from."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainer.checkpoint.built import Built
from trainer.checkpoint.format import Checkpoint, folder_of
from trainer.checkpoint.tensors import TrainedTensors
from trainer.console import say
from trainer.errors import UserError
from trainer.recipe import require
from trainer.report.trackers import Trackers, require_installed
from trainer.run.folder import Folder, Found
from trainer.run.identity import describe
from trainer.state import History, Job, Training


@dataclass(frozen=True)
class Claim:
    job: Job
    folder: Folder
    found: Found

    @property
    def finished(self) -> bool:
        return self.found.finished

    @property
    def history(self) -> History:
        return self.found.history

    def built(self) -> Built:
        """The model of the checkpoint that will be loaded. All ranks call this."""
        folder = self.job.mesh.on_first(self._find_final_checkpoint) if self.finished else self.found.checkpoint
        return Built.stored_in(Checkpoint(folder)) if folder else Built()

    def load_result(self, training: Training) -> None:
        """Gives a ready model the weights with which the run finished."""
        TrainedTensors(training, ()).restore(Checkpoint(self.job.mesh.on_first(self._find_final_checkpoint)))
        self.mark_ready_model()

    def mark_ready_model(self) -> None:
        """A notebook may pass it again, with its weights changed."""
        if self.job.ready_model is not None:
            self.job.ready_model.packtune_run = self.history.id

    def _find_final_checkpoint(self) -> Path:
        checkpoint = Checkpoint(folder_of(self.folder.checkpoints, self.history.final_step))
        if checkpoint.damage():
            problem = "This run is finished, but its last checkpoint is gone, so your model cannot get its weights"
            raise UserError(f"{problem}. Load {self.folder.final}, or choose another output_dir.")
        return checkpoint.folder


@contextmanager
def claimed(job: Job) -> Iterator[Claim]:
    """Holds the folder's lock and the trackers. All ranks call this."""
    require_installed(job.recipe.log.trackers)
    folder = Folder(Path(job.recipe.output_dir).expanduser())
    with ExitStack() as stack:
        found = job.mesh.on_first(lambda: _open(job, folder, stack))
        job.mesh.on_all(lambda: _require_shared(folder, job.mesh.rank))
        if found.finished:
            say(f"This run is already finished, after {found.history.step:,} steps. Its model is in {folder.final}.")
            say("To train further, raise train.epochs or train.max_steps. To start again, choose another output_dir.")
        yield Claim(job, folder, found)


def _open(job: Job, folder: Folder, stack: ExitStack) -> Found:
    stack.enter_context(folder.locked())
    found = folder.open(describe(job), getattr(job.ready_model, "packtune_run", None), job.task.uses_reference)
    if not found.finished:
        trackers = Trackers(job.accelerator)
        stack.push(lambda _type, error, _traceback: trackers.close(error))
        mlflow_run = trackers.start(job.recipe.log.trackers, folder.path, found.history, folder.notes.get("mlflow_run"))
        if mlflow_run:
            folder.note(mlflow_run=mlflow_run)
    return found


def _require_shared(folder: Folder, rank: int) -> None:
    seen = folder.path.is_dir() and folder.notes_file.name in os.listdir(folder.path)
    require(seen, f"Rank {rank} does not see {folder.path}. Put output_dir where all nodes share it.")
