"""A run as the loop sees it: resumes, logs, saves, and writes the final model."""

import math
import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self

import torch

from trainer.checkpoint.blueprint import draw_up
from trainer.checkpoint.export import Export
from trainer.checkpoint.format import Checkpoint, folder_of, prune, saved_steps
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.spot_check import SpotCheck
from trainer.checkpoint.tensors import TrainedTensors
from trainer.console import say
from trainer.errors import first_line
from trainer.parallel.mesh import Mesh
from trainer.recipe import require
from trainer.report import comparison, examples, metrics
from trainer.report.progress import evaluation, in_words, shown
from trainer.report.reporter import Reporter
from trainer.run.claim import Claim
from trainer.run.rendezvous import is_replicated, select_saving_ranks
from trainer.run.signals import Signals, StepInterrupted
from trainer.state import Evaluation, Training

MAX_ZERO_GRADIENT_STEPS = 20
BASELINE_TOLERANCE = 0.01  # relative; covers a change of precision or layout


class Run:
    """Building one loads the checkpoint, if there is one. All ranks call all methods."""

    def __init__(self, claim: Claim, training: Training, evaluate: Callable[[], Evaluation]) -> None:
        self.job = claim.job
        self.recipe = claim.job.recipe
        self.mesh = claim.job.mesh
        self.steps = claim.job.order.steps
        self.folder = claim.folder
        self.history = claim.history
        self.training = training
        self.engine = training.engine
        self._evaluate = evaluate
        self.latest = dict(self.history.latest)  # as the hooks gave them, where the history has them as JSON
        self.blueprint, files = self.mesh.on_first(partial(draw_up, self.job, training, self.history.model))
        self.tensors = TrainedTensors(training, set((self.blueprint.adapter or {}).values()))

        checkpoint = Checkpoint(claim.found.checkpoint) if claim.found.checkpoint else None
        stored = SpotCheck.stored_in(checkpoint) if checkpoint else None
        spot_check = stored or SpotCheck.before_training(self.job, self.engine.network)
        self.spot_check = self.mesh.on_first(lambda: spot_check)  # after an exception, any rank may write it
        self._earlier_best = claim.found.earlier_best
        self.reporter = Reporter(self.job, self.history, self.folder.metrics, self.folder.report)
        self._evaluate_start()
        if checkpoint:
            self.tensors.restore(checkpoint)
            say(f"Continuing from step {self.step:,} of {self.steps:,}.")
        else:
            self.history.examples = examples.answered(self.job, self.training, "before", [])
        claim.mark_ready_model()

        self.signals = Signals([hook.__code__ for hook in self.job.hooks.values() if hasattr(hook, "__code__")])
        self.saver = Saver(self.folder.checkpoints, self.mesh, files, self.folder.metrics)
        self._is_saved = True  # the latest checkpoint, which may be pending, holds the present state
        self._saved_at = time.monotonic()
        self._keeps_best = self.recipe.checkpoint.keep_best or bool(self.recipe.train.patience)
        self._process_id = os.getpid()

    def _evaluate_start(self) -> None:
        """A resumed run has the starting weights too at this point, in case its evaluation has changed.

        User-defined hooks can read what their fingerprint does not cover, so with those it always evaluates again.
        """
        history = self.history
        has_trained = getattr(self.job.ready_model, "packtune_run", None) == history.id
        has_new_scorer = history.scorer_version != self.job.scorer_version
        is_current = history.before and not history.hook_code and not has_new_scorer
        if not self.job.data.evals or has_trained or is_current:
            return
        found = self._evaluate()
        baseline = comparison.baseline(found)
        losses = [entry.get("metrics", {}).get("eval_loss") for entry in (history.before, baseline)]
        has_new_loss = None not in losses and not math.isclose(*losses, rel_tol=BASELINE_TOLERANCE, abs_tol=1e-3)
        has_new_loss = self.mesh.any(has_new_loss)
        if has_new_loss or (has_new_scorer and history.best_by.partition("/")[0] != "eval_loss"):
            reason = "The starting model's evaluation loss" if has_new_loss else "The scorer"
            self._earlier_best = self.mesh.on_first(partial(self._keep_earlier_best, reason))
            history.evals = []
            history.since_best = 0
        if has_new_loss or has_new_scorer:
            history.clear_scores()
            history.evaluation_pending |= history.ends(self.steps)
            self.latest = dict(history.latest)
        history.before = baseline
        history.scorer_version = self.job.scorer_version
        if not self.step:
            self.reporter.log(metrics.plain({"step": 0} | found.metrics))

    def _keep_earlier_best(self, reason: str) -> list[int]:
        steps = self.folder.keep_earlier_best(self.history, reason)
        self.folder.note()
        return steps

    def __enter__(self) -> Self:
        self.reporter.start()
        self.signals.catch()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if os.getpid() != self._process_id:  # a hook's forked child is exiting
            return
        try:
            if error and not self.signals.is_aborted:
                self._save_after_error()
            self.reporter.meter.stop()
            if error and self.step:
                if self.step in saved_steps(self.folder.checkpoints) and not self.signals.is_aborted:
                    progress = f"step {self.step:,} of {self.steps:,}"
                    say(f"Stopped and saved at {progress}. Run the same command again to continue.")
                self.reporter.write_page("failed" if isinstance(error, Exception) else "interrupted")
            self.saver.close()
        finally:
            self.signals.release()
        if isinstance(error, StepInterrupted):
            self.signals.leave()

    def _save_after_error(self) -> None:
        """Saves the completed steps. It uses no collective, since other ranks may not have failed."""
        update = self.training.update
        if update.is_applying:
            return say("The optimizer step did not complete, so the weights are inconsistent and are not saved.")
        try:
            if update.has_applied(self.step + 1):
                self._advance_step()
            # A checkpoint of weights that never had a gradient would only block the corrected recipe.
            if self.history.zero_gradient_steps or (self._is_saved and not self.saver.is_pending):
                return
            with select_saving_ranks(self.mesh, self.saver.launch_id, self.step) as mesh:
                if mesh:
                    self._save_over(mesh)
        except Exception as error:  # the original exception is the one to raise
            if self.step not in saved_steps(self.folder.checkpoints):
                say(f"Step {self.step:,} was not saved: {first_line(error)}")

    def _save_over(self, mesh: Mesh) -> None:
        if mesh.size < self.mesh.size:
            require(is_replicated(self.training), "the state is sharded, and not all ranks have stopped.")
            self.saver.close()
            self.saver = Saver(self.folder.checkpoints, mesh, self.saver.files, self.folder.metrics)
            self._is_saved &= self.step in saved_steps(self.folder.checkpoints)
        self.saver.mesh = mesh
        self.tensors.mesh = mesh
        self.saver.wait()
        if not self._is_saved:
            self._write_checkpoint(replace(self.spot_check, trained=None), background=False)

    def allow_interruption(self) -> AbstractContextManager[None]:
        """Lets SIGTERM abandon the block. With several ranks, it would leave the others in a collective."""
        return self.signals.allow_interruption() if self.mesh.size == 1 else nullcontext()

    @property
    def step(self) -> int:
        return self.history.step

    @property
    def stopped(self) -> bool:
        """Whether an earlier launch ended the run early."""
        return self.history.stopped

    @contextmanager
    def record_step(self, values: dict[str, Any]) -> Iterator[None]:
        """Logs a completed step after the block, which may add to `values` or raise."""
        try:
            with self.allow_interruption():
                yield
        finally:
            if os.getpid() == self._process_id:
                self.log_step(values)

    def _advance_step(self) -> None:
        self.history.step += 1
        self.history.best_final_step = None
        every = self.recipe.train.eval_every
        is_due = self.step == self.steps or (every and self.step % every == 0)
        self.history.evaluation_pending = bool(is_due and self.job.data.evals)
        self._is_saved = False

    def log_step(self, values: dict[str, Any]) -> None:
        self._advance_step()
        line = self._log(values)
        if self.history.zero_gradient_steps is not None:
            if line.get("grad_norm", 1):
                self.history.zero_gradient_steps = None
            else:
                self.history.zero_gradient_steps += self.job.task.expects_gradient(line)
        counts = {
            "real": line.get("tokens", 0),
            "computed": line.get("computed_tokens", 0),
            "padding": line.get("padding_tokens", 0),
            "trained": line.get("target_tokens", 0),
        }
        for name, count in counts.items():
            self.history.tokens[name] = self.history.tokens.get(name, 0) + count

    def _require_gradient(self, max_zero_steps: int) -> None:
        step_count = self.history.zero_gradient_steps or 0
        require(
            step_count < max_zero_steps,
            f"No step has had a finite, non-zero gradient in {step_count:,} attempts, so the model cannot learn. Check "
            "that the loss depends on the trained parameters: model.freeze, model.lora.targets, the adapter's type, a "
            "loss hook, or a teacher that equals the student.",
        )

    def _record_evaluation(self) -> dict[str, Any]:
        """Evaluates the present weights. Returns the metrics, and stores all other results in the history."""
        history = self.history
        with self.allow_interruption():
            found = self._evaluate()
            worse = comparison.worse(self.job, self.engine, history.before, found.cases)
        history.worst = examples.worst(self.job, found.losses)
        history.worse = worse
        history.intervals = metrics.plain(found.intervals)
        history.review = metrics.plain(found.review)
        return found.metrics

    def evaluate(self) -> None:
        history = self.history
        value = self._log(self._record_evaluation()).get(history.best_by)
        if value is not None:
            history.evals.append([self.step, value])
        history.since_best = 0 if history.is_best else history.since_best + 1
        history.evaluation_pending = False
        self._is_saved = False
        if self._has_plateaued() and self.step < self.steps:
            patience = self.recipe.train.patience
            evaluations = "1 evaluation" if patience == 1 else f"{patience} evaluations"
            change = "fallen" if history.lower_is_better else "risen"
            say(f"Stopping early: the {in_words(history.best_by)} has not {change} in {evaluations}.")
            history.stopped = True

    def _has_plateaued(self) -> bool:
        """Whether `train.patience` evaluations have passed without a new best."""
        return bool(self.job.data.evals) and self.history.since_best >= (self.recipe.train.patience or math.inf)

    def _log(self, values: dict[str, Any]) -> dict[str, Any]:
        line = metrics.plain({"step": self.step} | values)
        self.latest |= values
        self.history.latest |= line
        self.reporter.log(line)
        return line

    def end_step(self, stopping: bool) -> bool:
        """Evaluates and saves, if those are due. Returns whether the run stops, which any rank can request."""
        history = self.history
        self._require_gradient(MAX_ZERO_GRADIENT_STEPS)
        settings = self.recipe.checkpoint
        waited = (time.monotonic() - self._saved_at) / 60 / (settings.every_minutes or math.inf)  # of the period
        stopping, signalled, overdue, nearly_due, failed = self._on_any_rank(
            stopping, bool(self.signals.received), waited >= 1, waited > 0.5, self.saver.failed
        )
        history.stopped = stopping and self.step < self.steps
        history.evaluation_pending |= stopping and bool(self.job.data.evals)
        if failed:
            self.saver.wait()
        if history.evaluation_pending and not signalled:  # an evaluation can outlast a scheduler's grace period
            self.evaluate()
            signalled = self.mesh.any(bool(self.signals.received))
        if not history.evaluation_pending and (history.stopped or self.step == self.steps):
            return stopping or history.stopped  # `finish` saves
        if signalled:
            self.save(background=False)
            self.signals.leave()
        scheduled = settings.every and self.step % settings.every == 0
        if overdue or scheduled or (self._keeps_best and history.is_best):
            self.save()
        elif self.saver.shapes is None and (nearly_due or self._saves_by_step()):
            tensors, _ = self.tensors.capture()
            self.saver.reserve(tensors)
        self.reporter.refresh_page()
        return False

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        """Ranks must agree, and their clocks and signals do not."""
        if self.mesh.size == 1:
            return list(flags)
        return self.mesh.all_reduce_sum(torch.tensor(flags, dtype=torch.int32, device=self.mesh.device)).bool().tolist()

    def _saves_by_step(self) -> bool:
        periods = [self.recipe.checkpoint.every]
        if self._keeps_best and self.job.data.evals:
            periods.append(self.recipe.train.eval_every)
        return any(period and period < self.steps for period in periods)

    def save(self, background: bool = True, last: bool = False) -> None:
        spot_check = replace(self.spot_check, trained=None)
        if last or self.history.scores:  # beside an evaluation, a few more samples cost nothing
            spot_check = self.spot_check.after_training(self.job, self.engine.network)
        self._write_checkpoint(spot_check, background)

    def _write_checkpoint(self, spot_check: SpotCheck, background: bool) -> None:
        self.saver.mesh.on_all(self.folder.require_lock)
        tensors, training = self.tensors.capture()
        state = {
            "record": asdict(self.history),
            "model": asdict(self.blueprint),
            "training": training,
            "spot_check": asdict(spot_check),
        }
        spared = list(self._earlier_best)
        if self.history.best and self._keeps_best:
            spared.append(self.history.best.step)
        afterwards = partial(prune, self.folder.checkpoints, self.recipe.checkpoint.keep, spared)
        self.saver.save(self.step, tensors, state, afterwards, background)
        self._is_saved = True
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        history = self.history
        history.stopped = self.step < self.steps
        self.reporter.meter.stop()
        self._require_gradient(max_zero_steps=1)
        if self.step and history.zero_gradient_steps == 0:
            say("No step had a learning signal, so the model has learned nothing.")
        self.saver.wait()
        best_step = self.mesh.on_first(self._find_best_step) if self._has_plateaued() else None
        if not self._is_saved or self.spot_check.trained is None or best_step != history.best_final_step:
            history.best_final_step = best_step
            self.save(background=False, last=True)
        self.saver.close()
        if best_step:
            self._restore_best(Checkpoint(folder_of(self.folder.checkpoints, best_step)))
        history.examples = examples.answered(self.job, self.training, "after", history.examples)
        self.mesh.on_first(self._write_final)

    def _find_best_step(self) -> int | None:
        best = self.history.best
        if best is None:
            return None
        if damage := Checkpoint(folder_of(self.folder.checkpoints, best.step)).damage():
            say(f"final/ will hold the last step, since the checkpoint of step {best.step:,} is unusable: {damage}.")
            return None
        return best.step

    def _restore_best(self, checkpoint: Checkpoint) -> None:
        """Gives the model the weights of `checkpoint`, and the history its scores. Nothing is saved after this."""
        self.tensors.restore(checkpoint)
        best_history = checkpoint.history
        for name in ("latest", "intervals", "worst", "worse", "review"):
            setattr(self.history, name, getattr(best_history, name))
        self.latest = dict(best_history.latest)
        if best_history.scorer_version != self.history.scorer_version:
            self.latest |= self._record_evaluation()
            self.history.latest = metrics.plain(self.latest)

    def _write_final(self) -> None:
        folder = self.folder
        history = self.history
        checkpoint = Checkpoint(folder_of(folder.checkpoints, history.final_step))
        export = Export(checkpoint, replace(self.recipe.model, name=None), self.mesh.device)
        with folder.writing_final() as partial_final:
            export.write(partial_final)
        selection = f". The model and its scores are those of the best step, {history.final_step:,}"
        selection = selection if history.best_final_step else ""
        self.reporter.write_page(("stopped early" if history.stopped else "finished") + selection)
        folder.note(record=asdict(history), finished=True)

        examples.print_examples(history.examples)
        comparison.print_comparison(history)
        scores = f"Evaluation {evaluation(history.latest)}. " if self.job.data.evals else ""
        say(f"\nFinished at step {self.step:,}{selection}. {scores}Wrote {folder.final} and {folder.report}.")
        best = history.best
        if best and history.scores and best.step != history.final_step and best.step in saved_steps(folder.checkpoints):
            command = f"packtune export --output_dir {shlex.quote(str(folder.path))} --from best"
            better = f"{'lower' if history.lower_is_better else 'higher'} {in_words(history.best_by)}"
            say(f"Step {best.step:,} had a {better}, {shown(best.value)}. To get it: {command}")
