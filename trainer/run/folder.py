"""Claims `output_dir` for one live run, and finds what it already holds. Only the first rank uses this."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock

from trainer.checkpoint.format import Checkpoint, folder_of, newest_whole, recover_replaced_checkpoints, saved_steps
from trainer.console import say
from trainer.errors import UserError
from trainer.files import LEFTOVERS, discard, staged, write_text, writing
from trainer.recipe import require
from trainer.report import metrics
from trainer.report.page import is_page
from trainer.run import final
from trainer.run.identity import NO_EVALUATION, differences
from trainer.run.lock import is_taken_over, lock_directory
from trainer.state import History

ELSEWHERE = "choose another output_dir"
REFERENCE_SCORES = re.compile(rb'\{("[0-9a-f]{24}": [^,"]+(, )?)+\}')


@dataclass(frozen=True)
class Found:
    """Where a command goes on from."""

    history: History
    checkpoint: Path | None
    finished: bool = False
    earlier_best: list[int] = field(default_factory=list)  # steps that were best on other evaluation data


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.final = path / "final"
        self.metrics = path / "metrics.jsonl"
        self.report = path / "report.html"
        self.reference = path / "reference.json"
        self.notes_file = path / "run.json"
        self.notes: dict[str, Any] = {}
        self._lock: BaseFileLock | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        with lock_directory(self.path) as self._lock:
            yield

    def require_lock(self) -> None:
        require(not is_taken_over(self._lock), f"Another run has taken over {self.path}, so this one stops unsaved.")

    def note(self, **values: Any) -> None:
        self.notes |= values
        write_text(self.notes_file, json.dumps(self.notes, indent=1))

    def open(self, new: History, trained_by: str | None, uses_reference: bool) -> Found:
        """`trained_by` is the run, if any, that has already trained the ready model in this process."""
        noted = self._read_notes()
        recover_replaced_checkpoints(self.checkpoints)
        if noted and noted.id == trained_by:
            new = replace(new, model=noted.model)
        if noted and saved_steps(self.checkpoints) and new.recipe["optim"]["lr"] is None:
            # The default is not known until the model is built, so a stored rate stands.
            optim = new.recipe["optim"] | {"lr": noted.recipe["optim"]["lr"]}
            new = replace(new, recipe=new.recipe | {"optim": optim})
        finished = self.notes.get("finished") and final.is_whole(self.final, self.notes.get("final_files", {}))
        if noted and finished and noted.ends(new.steps):
            self._refuse_changes(noted, new)
            return Found(noted, None, finished=True)

        checkpoint = newest_whole(self.checkpoints)
        if noted and noted.id == trained_by and uses_reference:
            is_same = (new.steps, new.eval_data, new.hook_code) == (noted.steps, noted.eval_data, noted.hook_code)
            all_scored = checkpoint and self._owns_reference() and is_same
            require(all_scored, "This task compares with the starting model, and yours has trained. Load it again.")
        self._refuse_foreign(bool(noted or checkpoint), uses_reference)
        old = checkpoint.history if checkpoint else noted
        if old and (saved_steps(self.checkpoints) or self.final.exists()):
            self._refuse_changes(old, new)
        lost = f"{self.path} has a final model, but no whole checkpoint to go on from. To train that model further"
        require(checkpoint or not self.final.exists(), f"{lost}, give it as model.name and {ELSEWHERE}.")

        self._tidy(checkpoint)
        if manifest := self.notes.get("final_files"):
            self.notes["final_files"] = final.upgrade_manifest(self.final, manifest, self.notes_file.stat().st_mtime)
        if uses_reference and noted and noted.hook_code not in (None, new.hook_code):
            self.reference.unlink(missing_ok=True)  # it holds sums of `token_loss`, which may have been edited
        history = self._continued(checkpoint.history, new) if checkpoint else new
        self._write_recipe(history, noted or old)
        self.note(record=asdict(history), finished=False)
        metrics.rewind(self.metrics, history.step)
        folder = checkpoint.folder if checkpoint else None
        return Found(history, folder, earlier_best=self.notes.get("earlier_best", []))

    def keep_earlier_best(self, history: History, reason: str) -> list[int]:
        """Protects the best checkpoint of a search that is about to restart. Returns all protected steps."""
        if history.best:
            say(f"{reason} has changed, so the search for the best starts again. Step {history.best.step} stays.")
            self.notes["earlier_best"] = sorted({*self.notes.get("earlier_best", []), history.best.step})
        return self.notes.get("earlier_best", [])

    @contextmanager
    def writing_final(self) -> Iterator[Path]:
        """An empty folder, whose files then replace those that the run wrote to `final/` before."""
        old = self.notes.get("final_files", {})
        self.note(owns_final=True, final_files=old)
        with staged(self.final) as partial:
            yield partial
            new = final.manifest_of(partial)
            self.note(final_files=final.either(old, new))
            final.make_room(self.final, partial, old, new)
        self.note(final_files=new)

    def _read_notes(self) -> History | None:
        try:
            notes = json.loads(self.notes_file.read_bytes())
            history = History(**notes["record"])
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UserError(f"{self.notes_file} describes no run. Move it away, or {ELSEWHERE}.") from error
        if notes.get("owns_final") and "final_files" not in notes:
            notes["final_files"] = final.guessed_manifest(self.final, self.notes_file.stat().st_mtime)
        self.notes = notes
        return history

    def _refuse_foreign(self, holds_run: bool, uses_reference: bool) -> None:
        foreign = [] if holds_run else [self.metrics, self.checkpoints]
        if not self.notes.get("owns_final"):
            foreign.append(self.final)
        if not (self.report.is_file() and is_page(self.report.read_bytes())):
            foreign.append(self.report)
        if uses_reference and not self._owns_reference():
            foreign.append(self.reference)
        for path in foreign:
            is_empty_folder = path.is_dir() and not any(path.iterdir())
            if is_empty_folder:
                discard(path)
            cure = f"Move it away, or {ELSEWHERE}."
            require(is_empty_folder or not path.exists(), f"{path} was not written by this run. {cure}")

    def _owns_reference(self) -> bool:
        return self.reference.is_file() and bool(REFERENCE_SCORES.fullmatch(self.reference.read_bytes()))

    def _refuse_changes(self, old: History, new: History) -> None:
        if found := differences(old, new):
            lines = "".join(f"\n  {line}" for line in found)
            raise UserError(f"{self.path} holds another run:{lines}\nUndo that to continue it, or {ELSEWHERE}.")

    def _continued(self, old: History, new: History) -> History:
        stopped = old.stopped and new.steps == old.steps
        history = replace(old, recipe=new.recipe, data=new.data, steps=new.steps, stopped=stopped)
        history = replace(history, teacher=new.teacher, hook_code=new.hook_code)
        if new.steps > old.steps and old.extensions is not None:
            history.extensions = [*old.extensions, [old.step, old.steps]]
        if new.eval_data == old.eval_data and old.hook_code in (None, new.hook_code):
            return history
        history.clear_scores()
        if new.eval_data == NO_EVALUATION:
            return replace(history, evaluation_pending=False)
        self.keep_earlier_best(old, "A loss or score hook" if new.eval_data == old.eval_data else "The evaluation data")
        history = replace(history, best_by=new.best_by, lower_is_better=new.lower_is_better)
        history.evaluation_pending |= history.ends(new.steps)  # no later step would be evaluated
        return replace(history, eval_data=new.eval_data, evals=[], since_best=0)

    def _write_recipe(self, history: History, earlier: History | None) -> None:
        """Under the first name that holds nothing of the user's."""
        ours = [_recipe_text(known).encode() for known in (history, earlier) if known]
        for name in ("recipe.yaml", "recipe.resolved.yaml"):
            path = self.path / name
            if not path.exists() or (path.is_file() and path.read_bytes().replace(b"\r\n", b"\n") in ours):
                return write_text(path, _recipe_text(history))

    def _tidy(self, checkpoint: Checkpoint | None) -> None:
        """Clears away what came after the checkpoint."""
        with writing(self.path):
            for folder in (self.path, self.checkpoints, self.final):
                for path in list(folder.glob(LEFTOVERS)):
                    discard(path)
            for step in saved_steps(self.checkpoints):
                if checkpoint is None or step > checkpoint.history.step:
                    damaged = folder_of(self.checkpoints, step)
                    damaged.rename(damaged.with_name(f"damaged-{step}-{uuid.uuid4().hex[:4]}"))
            if checkpoint is None:  # these are of no use without the weights that they describe
                self.notes = {}
                self.report.unlink(missing_ok=True)
                if self._owns_reference():
                    self.reference.unlink()


def _recipe_text(history: History) -> str:
    return yaml.safe_dump(history.recipe, sort_keys=False, allow_unicode=True)
