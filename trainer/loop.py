"""The training loop, and the hooks that a subclass overrides."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from trainer.batch import Sample
from trainer.optim.adamw import default_optimizer
from trainer.optim.several import Optimizers
from trainer.run.claim import claimed
from trainer.run.hook_code import find_user_hooks
from trainer.run.run import Run
from trainer.scoring import Scoring
from trainer.state import Evaluation
from trainer.tasks import Classify, Dpo
from trainer.tasks.task import SampleLosses
from trainer.wiring import is_true

Metrics = dict[str, Any]


class Trainer(Scoring):
    """`Trainer(recipe).train()`. A ready model, tokenizer or `datasets.Dataset` replaces the recipe's."""

    step = 0
    stopping = False

    def train(self) -> Metrics:
        """Trains, or continues the run in `output_dir`, and returns the last metrics."""
        with claimed(replace(self.job(), hooks=find_user_hooks(self, self.task))) as claim:
            if claim.finished:
                self.step = claim.history.step
                return self.result_of(claim)
            training = self.set_up(claim=claim)
            with self.engine:
                self.on_train_start(range(1, len(self.steps) + 1))
                with Run(claim, training, self._run_evaluation) as run:
                    self.step = run.step
                    self.stopping = self.mesh.any(self.stopping or run.stopped)
                    if run.history.evaluation_pending:
                        self.stopping = run.end_step(self.stopping)
                    while self.step < len(self.steps) and not self.stopping:
                        with run.allow_interruption():
                            metrics = self.train_step()
                        with self._hook_errors.synchronize("on_step_end"), run.record_step(metrics):
                            stopping = is_true(self.on_step_end(metrics)) or self.stopping
                        self.stopping = run.end_step(stopping)
                    run.finish()
            return run.latest

    def train_step(self) -> Metrics:
        began = time.perf_counter()
        self.step += 1
        self.seed_step(self.step - 1)  # for a reward that draws random numbers
        step = self.draw(self.step)
        following = self.draw_ahead(self.step + 1)
        self.seed_step(self.step)
        if not self.model.training:
            self.model.train()
        lr = self.update.begin(self.step)
        while True:
            with self._hook_errors.defer_loss_errors():
                outcome = self.engine.forward_backward(step, self.update.loss_scale, following, self.update.apply)
            if not self.update.overflowed(outcome.metrics["loss"], outcome.grad_norm):
                break
        grad_norm = self.update.end(self.step, outcome.metrics["loss"], outcome.grad_norm)
        seconds = time.perf_counter() - began
        self.engine.record_step_time(seconds, len(self.steps) - self.step)
        return {"step": self.step, **outcome.metrics, "grad_norm": grad_norm, "lr": lr, **outcome.counts(seconds)}

    def evaluate(self) -> Metrics:
        """Scores the model as it is now, trained or not, on the evaluation data."""
        with self._hook_errors.defer_loss_errors():
            return {"step": self.step, **self.run_evaluator().metrics}

    def _run_evaluation(self) -> Evaluation:
        self.seed_step(0)  # a hook draws the same random numbers in every evaluation
        with self._hook_errors.synchronize("evaluate") if self.own_hook("evaluate") else nullcontext():
            return self.evaluation()

    def stop(self) -> None:
        self.stopping = True

    # Hooks. The task works whichever of them a subclass overrides.

    def build_model(self) -> PreTrainedModel:
        """A transformers or PEFT model. The trainer casts, places and shards it afterwards."""
        return self.with_adapters(self.loaded_model() if self.model is None else self.model)

    def build_optimizer(self) -> Optimizers:
        """One optimizer or several, over `self.model`. Each group's rate is its peak, and follows the schedule."""
        return default_optimizer(self.model, self.recipe.optim, self.task.units(self.model))

    def render(self, record: dict[str, Any]) -> list[Sample]:
        """A raw record's tokenized samples."""
        return self.renderer(record)

    def token_loss(self, logits: Tensor, targets: Tensor, **extras: Tensor) -> Tensor:
        """[n, vocabulary] logits and [n] token ids to [n] losses. Further parameters name extras to read."""
        return self.task.token_loss(logits, targets, **extras)

    def sample_loss(self, log_probs: Tensor, samples: Sequence[Sample]) -> SampleLosses:
        """For a loss that is no sum over tokens: [n] summed log-probabilities to a loss for each sample or pair."""
        return self.task.sample_loss(log_probs, samples) if self.task.sample_loss else -log_probs

    def score(self, answer: str, record: dict[str, Any]) -> float | Mapping[str, float]:
        """What a generated answer to a raw record is worth. It replaces `train.score`, and is the reward in GRPO."""
        raise NotImplementedError

    def on_train_start(self, steps: range) -> None:
        """Runs before the first of `steps`. The weights are the starting ones, even in a resumed run."""

    def on_step_end(self, metrics: Metrics) -> bool | None:
        """Runs on every rank. What it adds to `metrics` is logged. To end the run, return True or call `stop`."""


class DpoTrainer(Trainer):
    task_class = Dpo


class ClassifyTrainer(Trainer):
    task_class = Classify
