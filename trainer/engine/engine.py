"""A step's samples in, its gradient out. Falls back when memory runs out or a speed-up fails its check."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trainer.batch import Batch, Sample, Step, on_device
from trainer.console import say
from trainer.engine import check
from trainer.engine.arrange import arrange
from trainer.engine.compiler import Compiler, is_compilation_profitable
from trainer.engine.cuda_graphs import CudaGraphs
from trainer.engine.graph_setup import GraphBuilder
from trainer.engine.layout import LaidOut, Layout, MicroBatch
from trainer.engine.loss import TokenLoss, token_losses
from trainer.engine.memory import Plan
from trainer.engine.objective import Objective
from trainer.engine.passes import Losses
from trainer.engine.planner import Planner
from trainer.engine.totals import Totals
from trainer.errors import UserError
from trainer.model.network import evaluating, layers
from trainer.model.patches import Patches
from trainer.parallel.gradients import Gradients
from trainer.recipe import ModelConfig

SCORED_GROUPS = 256  # that are laid out at a time
TIMED_STEPS = 4


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, float]  # the loss, and what a `sample_loss` logs beside it
    grad_norm: float  # of the scaled gradient
    tokens: int
    target_tokens: int
    computed_tokens: int
    padding_tokens: int

    def counts(self, seconds: float) -> dict[str, float]:
        return {
            "tokens": self.tokens,
            "target_tokens": self.target_tokens,
            "computed_tokens": self.computed_tokens,
            "padding_tokens": self.padding_tokens,
            "tokens_per_second": self.tokens / seconds,
        }


@dataclass(frozen=True)
class Scores:
    losses: Tensor  # [samples] each one's summed token loss
    predictions: Tensor  # [samples, prediction_width] the sums of `Objective.predict`


class Engine:
    """All ranks call all methods. Leaving a `with` block gives the model its own code back."""

    def __init__(
        self,
        layout: Layout,
        objective: Objective,
        gradients: Gradients,
        planner: Planner,
        plan: Plan,
        patches: Patches,
        graph_builder: GraphBuilder,
        settings: ModelConfig,
    ) -> None:
        self.layout = layout
        self.passes = layout.passes
        self.network = layout.passes.network
        self.mesh = layout.passes.mesh
        self.objective = objective
        self.gradients = gradients
        self.planner = planner
        self.plan = plan
        self.settings = settings
        self.on_policy = graph_builder.on_policy
        self.compiler: Compiler | None = None
        self.graphs: CudaGraphs | None = None
        self._graph_builder = graph_builder
        self._patches = patches
        self._arrangement = Patches()
        self._token_losses: TokenLoss = partial(token_losses, objective.token_loss)
        self._ahead: LaidOut | None = None
        self._unchecked: set[int] = set()  # turns whose compiled code must be checked before it counts
        self._may_compile = settings.compile == "auto" and self.mesh.device.type == "cuda"
        self._step_seconds: list[float] = []
        self.follow(plan)
        if settings.compile is True:
            self.enable_compilation()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.compiler = None
        self.follow(replace(self.plan, graphed=False))
        self._arrangement.undo()
        self._patches.undo()
        if self.network.vision:
            self.network.vision.expect([])

    def follow(self, plan: Plan) -> None:
        """Runs by this plan from now on."""
        self.plan = plan
        self._arrangement.undo()
        self._arrangement = arrange(self.network.stock, plan, self.compiler if self.network.packed else None)
        self._token_losses = partial(token_losses, self.objective.token_loss)
        if self.compiler:
            self._token_losses = self.compiler(self._token_losses)
        self.graphs = None  # the next step captures them
        self._ahead = None

    def enable_compilation(self) -> None:
        """Compiles the layers and the loss from the next step on."""
        self.compiler = Compiler()
        self._may_compile = False
        self._unchecked = {0}
        self.follow(self.plan)

    def record_step_time(self, seconds: float, steps_left: int) -> None:
        """With `model.compile` auto, enables compilation if the first steps show that it saves time."""
        if self._may_compile and len(self._step_seconds) < TIMED_STEPS:
            self._step_seconds.append(seconds)
            if len(self._step_seconds) == TIMED_STEPS:
                profitable = is_compilation_profitable(layers(self.network.stock), self._step_seconds, steps_left)
                if self.mesh.any(profitable):
                    self.enable_compilation()

    def forward_backward(
        self,
        step: Step,
        loss_scale: float = 1.0,
        following: Step | None = None,
        update: Callable[[Tensor], None] | None = None,
    ) -> Outcome:
        """Leaves `loss_scale` times the step's gradient in the parameters, the same on all ranks.

        Args:
            following: The next step, which is collated and copied while the device works on this one.
            update: Gets the gradient's norm before the host has waited for anything, to queue the optimizer's work.
                The norm is NaN if the gradient must not be used.
        """
        while True:
            if self.plan.graphed and not self.graphs:
                self._capture_graphs()
            laid_out = self._laid_out(step)
            # Pictures take long enough to decode that the following step's must start at once.
            self._ahead = self._laid_out(following) if following and self.network.vision else None
            totals = self._queue(laid_out, loss_scale)
            if update:
                update(torch.where(totals.void | ~totals.loss.isfinite(), math.nan, totals.grad_norm))
            self._ahead = self._laid_out(following) if following else None
            totals = totals.on_host()
            if not totals.void:
                break
            self._recover(totals)
        metrics = self.objective.metrics(totals.losses, step, self.mesh.device)
        metrics["loss"] += float(totals.balance_loss)
        metrics |= step.metrics
        return Outcome(
            metrics=metrics,
            grad_norm=float(totals.grad_norm),
            tokens=sum(map(len, step.samples)),
            target_tokens=int(totals.target_tokens),
            computed_tokens=int(totals.computed_tokens),
            padding_tokens=int(totals.padding_tokens),
        )

    def _laid_out(self, step: Step) -> LaidOut:
        if self._ahead and self._ahead.step is step:
            return self._ahead
        return self.layout(step, self.plan, self.graphs.sizes if self.graphs else ())

    def _with_pictures(self, laid_out: LaidOut) -> Iterator[MicroBatch]:
        """The micro-batches. Each picture is decoded ahead, encoded once, and let go after its last one."""
        vision = self.network.vision
        if vision:
            vision.expect(laid_out.picture_inputs, self._ahead.picture_inputs if self._ahead else ())
        for micro_batch in laid_out.micro_batches:
            yield micro_batch
            if vision and micro_batch.shard.picture_inputs:
                vision.release(micro_batch.shard.picture_inputs)

    def _queue(self, laid_out: LaidOut, loss_scale: float) -> Totals:
        step = laid_out.step
        compiled = self._check_compiled(laid_out, loss_scale)
        totals = Totals.zeros(laid_out.turns, len(step.samples), self.mesh.device)
        self.gradients.clear()
        try:
            for micro_batch in self._with_pictures(laid_out):
                last = micro_batch is laid_out.micro_batches[-1]
                self._accumulate(step, micro_batch, loss_scale, totals, compiled, last)
        except torch.OutOfMemoryError as error:
            if self.passes.lockstep:  # the other ranks wait inside a collective, and cannot be called back
                raise self._out_of_memory() from error
            totals.out_of_memory.add_(1)
        if self.graphs and self.graphs.snapshot.is_stale():  # checked last, while the device is busy
            totals.stale_graphs.add_(1)
        self.gradients.reduce()
        self.mesh.all_reduce_sum(totals.whole)
        totals.grad_norm.copy_(self.gradients.norm())
        return totals

    def _accumulate(
        self, step: Step, micro_batch: MicroBatch, loss_scale: float, totals: Totals, compiled: bool, last: bool
    ) -> None:
        def reweigh(losses: Tensor) -> Tensor:
            losses = losses.float().requires_grad_()
            loss = self.objective.loss(losses, step, micro_batch.indices)
            totals.loss.add_(loss.detach())
            return torch.autograd.grad(loss, losses)[0]

        compilations = self.compiler.compilations if self.compiler else 0
        losses = self._backward(
            micro_batch,
            loss_scale,
            compiled,
            reweigh=reweigh if self.objective.sample_loss else None,
            around_body=self.gradients.reducing() if last else None,
        )
        if self.compiler and self.compiler.compilations > compilations:
            totals.unchecked[micro_batch.turn].add_(1)
        indices = on_device(torch.tensor(micro_batch.indices, dtype=torch.long), self.mesh.device)
        totals.losses.index_add_(0, indices, losses.samples)
        totals.loss.add_(losses.samples.sum() + losses.balance)
        totals.balance_loss.add_(losses.balance)
        totals.target_tokens.add_(len(micro_batch.shard.targets.uses))
        totals.computed_tokens.add_(micro_batch.computed_tokens)
        totals.padding_tokens.add_(micro_batch.padding_tokens)

    def _backward(self, micro_batch: MicroBatch, loss_scale: float, compiled: bool, **options: Any) -> Losses:
        """Graphs replay the layers as they were captured, so with graphs `compiled` affects only the loss."""
        shard = self._annotated(micro_batch)
        with self.compiler.active(compiled) if self.compiler else nullcontext():
            return self.passes.backward(
                shard, self._token_losses, self.plan.chunk, scale=loss_scale, body=self.graphs, **options
            )

    def _compute_sample_losses(self, micro_batch: MicroBatch, loss_scale: float, compiled: bool) -> Tensor:
        return self._backward(micro_batch, loss_scale, compiled).samples

    def _annotated(self, micro_batch: MicroBatch) -> Batch:
        shard = micro_batch.shard
        annotator = self.objective.annotator
        if annotator is None or not self.objective.annotation:
            return shard
        extras = {
            **shard.targets.extras,
            annotator.name: annotator(self.passes, micro_batch.samples, shard, self.plan.chunk),
        }
        return replace(shard, targets=replace(shard.targets, extras=extras))

    def _check_compiled(self, laid_out: LaidOut, loss_scale: float) -> bool:
        """Compares new compiled code with eager code. Says whether this step may run compiled."""
        if not self.compiler or not self._unchecked:
            return self.compiler is not None
        problem = None
        conclusive = True
        for micro_batch in laid_out.micro_batches:
            if micro_batch.turn in self._unchecked:
                eager = partial(self._compute_sample_losses, micro_batch, loss_scale, False)
                compiled = partial(self._compute_sample_losses, micro_batch, loss_scale, True)
                try:
                    problem = check.mismatch(self.network, self.gradients, eager, compiled) or problem
                except check.Inconclusive:
                    conclusive = False
        if problem := self._on_any_rank(self.compiler.problem or problem):
            graphs = self.graphs
            self._disable_compilation(problem)
            self.graphs = graphs  # they have passed their own check
            return False
        if self.mesh.any(not conclusive):
            return False
        self._unchecked = set()
        return True

    def _disable_compilation(self, error_message: str) -> None:
        say(f"Compiling {error_message}, so training goes on uncompiled.")
        self.compiler = None
        self.follow(self.plan)

    def _capture_graphs(self) -> None:
        """If compiled graphs fail their check and uncompiled ones pass, the compiler is at fault."""
        result = self._graph_builder.build(self.plan, self.compiler)
        if isinstance(result, str) and self.compiler:
            error_message, result = result, self._graph_builder.build(self.plan, None)
            if not isinstance(result, str):
                self._disable_compilation(error_message)
        if isinstance(result, str):
            self._disable_graphs(result)
        else:
            self.graphs = result

    def _disable_graphs(self, error_message: str) -> None:
        say(f"A CUDA graph {error_message}, so training goes on without graphs.")
        self.follow(replace(self.plan, graphed=False))

    def _on_any_rank(self, problem: str | None) -> str | None:
        return next(filter(None, self.mesh.all_gather(problem)), None)

    def _recover(self, totals: Totals) -> None:
        """Changes what made the step void. Every rank has the same totals, and so makes the same change."""
        self._unchecked |= set(totals.unchecked.nonzero().flatten().tolist())
        if totals.stale_graphs:
            self._disable_graphs("cannot follow a change to the model's attributes, hooks or parameters")
        elif totals.out_of_memory:
            thriftier = self.planner.after_running_out(self.plan)
            if thriftier is None:
                raise self._out_of_memory()
            self.follow(thriftier)
            say(f"Out of memory. Running the step again with {self.plan.describe(self.planner.sizes)}.")
        else:
            return
        gc.collect()
        torch.cuda.empty_cache()

    def _out_of_memory(self) -> UserError:
        return UserError(
            f"Out of memory with {self.plan.describe(self.planner.sizes)}. Lower batch.tokens_per_device or "
            "batch.max_length, set model.activation_checkpointing true, or use more devices with parallel.sharding "
            "fsdp and a larger parallel.sequence."
        )

    def score(self, samples: Sequence[Sample]) -> Scores:
        """Without gradients or dropout. The same on all ranks."""

        def measured(logits: Tensor, tokens: Tensor, **extras: Tensor) -> Tensor:
            losses = self._token_losses(logits, tokens, **extras).float()
            predictions = self.objective.predict(logits, tokens)
            return torch.column_stack(
                [losses, torch.zeros_like(losses) if predictions is None else predictions.float()]
            )

        columns = 1 + self.objective.prediction_width
        sums = torch.zeros(len(samples), columns, dtype=torch.float64, device=self.mesh.device)
        block = SCORED_GROUPS * self.objective.group_size
        with evaluating(self.network.model):
            for start in range(0, len(samples), block):
                some = samples[start : start + block]
                laid_out = self.layout(Step(some, np.zeros(len(some))), self.plan)
                for micro_batch in self._with_pictures(laid_out):
                    rows = on_device(start + torch.tensor(micro_batch.indices, dtype=torch.long), self.mesh.device)
                    sums[rows] += self.passes.measure(self._annotated(micro_batch), measured, self.plan.chunk)
        sums = self.mesh.all_reduce_sum(sums).cpu()
        return Scores(losses=sums[:, 0], predictions=sums[:, 1:])
