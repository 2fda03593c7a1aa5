"""From a `Trainer`'s inputs and hooks to what trains: the model, its optimizer, the engine and the update."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import set_seed
from transformers import PreTrainedModel

from trainer.batch import Sample, Step
from trainer.checkpoint.built import Built
from trainer.console import say
from trainer.engine.annotator import Annotator
from trainer.engine.assemble import build_engine, place_model
from trainer.engine.engine import Engine
from trainer.engine.objective import Objective
from trainer.generate.local import LocalSampler, stop_tokens
from trainer.inputs import Inputs
from trainer.model.freeze import freeze
from trainer.model.load import compute_dtype, load_model
from trainer.model.lora import adapted
from trainer.optim.several import Optimizers, combined
from trainer.optim.update import Update
from trainer.recipe import Recipe, require
from trainer.run.claim import Claim
from trainer.run.hook_code import LOSS_HOOKS, find_user_hooks, select_hooks
from trainer.run.hook_errors import HookErrors
from trainer.state import Training
from trainer.tasks.policy import Policy


def is_true(returned: Any) -> bool:
    """True as Python, NumPy or torch spell it. A hook that happens to return a number or a dict means no stop."""
    if hasattr(returned, "item") and returned.shape == ():
        returned = returned.item()
    return returned is True


class Wiring(Inputs, ABC):
    # From `set_up` on
    optimizer: torch.optim.Optimizer
    engine: Engine
    update: Update
    sampler: LocalSampler

    _built = Built()  # by the run that is continued
    _finished: Claim | None = None  # a run that had ended before, whose weights are not loaded yet

    @abstractmethod
    def build_model(self) -> PreTrainedModel: ...

    @abstractmethod
    def build_optimizer(self) -> Optimizers: ...

    @cached_property
    def _hook_errors(self) -> HookErrors:
        return HookErrors(self.mesh)

    def set_up(self, steps: int | None = None, claim: Claim | None = None) -> Training:
        """Builds all that trains: for the whole run, or for its first `steps`."""
        unit = "pairs" if self.task.schema.group_size == 2 else "samples"
        size = self.order.size // self.task.schema.group_size
        say(f"{self.data.summary()}\nSteps: {self.order.steps:,}, with up to {size:,} {unit} each.")
        self.seed_step(0)
        self._built = claim.built() if claim else Built()
        self.model = self.with_adapters(self.build_model())
        if self._lr_follows_model:
            stored = claim.history.recipe["optim"]["lr"] if claim else None
            default = self.task.default_lr(hasattr(self.model, "peft_config"))
            self.recipe = self._with_lr(default if stored is None else stored)
            self.task.recipe = self.recipe
        freeze(self.model, self.recipe.model, self._built.trained)
        trains = any(parameter.requires_grad for parameter in self.model.parameters())
        require(trains, "The model has no trainable parameter. Check model.freeze, or the model that you give.")
        self.task.prepare_model(self.model, self.tokenizer, self.classes)
        own_optimizer = self.own_hook("build_optimizer") is not None
        placed = place_model(
            self.model, self.task.head, self._running_recipe, self.mesh, own_optimizer, self.data_processor
        )
        self.optimizer = combined(self.build_optimizer())
        pad_token = self.tokenizer.pad_token_id or 0
        objective = self.objective(self.task.annotator(placed.network, self.mesh, self.longest))
        if select_hooks(find_user_hooks(self, self.task), LOSS_HOOKS):
            objective = self._hook_errors.wrap_losses(objective)
        expected = map(self.task.expected, self.steps)
        self.engine = build_engine(
            placed,
            objective,
            self.optimizer,
            self.recipe,
            self.mesh,
            self.longest,
            expected,
            pad_token,
            step_count=len(self.steps),
            on_policy=self.task.on_policy,
        )
        fp16 = placed.network.dtype == torch.float16
        extensions = (claim.history.extensions if claim else None) or ()
        self.update = Update(
            self.optimizer, self.engine.gradients, self.recipe.optim, len(self.steps), fp16, placed.grids, extensions
        )
        self.sampler = self.sampler_of(self.engine)
        self.task.start(self.engine, self.groups(steps))
        return Training(self.model, self.engine, self.update, self.sampler)

    def draw(self, number: int) -> Step:
        """What trains in a step, counted from 1."""
        policy = Policy(self.sampler, self.scorer, self.tokenizer, self.mesh)
        return self.task.step(self.steps.draw(number), number, policy)

    def draw_ahead(self, number: int) -> Step | None:
        """A later step, if there is one that does not depend on the weights."""
        return None if self.task.on_policy or number > len(self.steps) else self.draw(number)

    def result_of(self, claim: Claim) -> dict[str, Any]:
        """A finished run's last metrics. A ready model gets the weights that they describe."""
        self._finished = claim
        if self._ready_model is not None:
            self._load_result(claim, steps=0)
        return claim.history.latest

    def _load_result(self, claim: Claim, steps: int | None) -> None:
        self._finished = None
        training = self.set_up(steps, claim)
        with self.engine:
            claim.load_result(training)

    def sampler_of(self, engine: Engine, stops: Collection[int] = ()) -> LocalSampler:
        return LocalSampler(engine, stop_tokens([*self.trained_stops, *stops], self.tokenizer, engine.network.stock))

    @property
    def _running_recipe(self) -> Recipe:
        """With the precision that the task needs, which can depend on the data."""
        if self.classes and self.task.needs_fp32 and self.recipe.model.precision == "auto":
            return replace(self.recipe, model=replace(self.recipe.model, precision="fp32"))
        return self.recipe

    def loaded_model(self) -> PreTrainedModel:
        dtype = compute_dtype(self._running_recipe.model.precision, self.mesh.device)
        architecture = self._built.architecture
        model = load_model(self._base, self.config, self.task.head, self.classes, dtype, self.mesh.device, architecture)
        self.task.initialise(model)
        if self._adapter:
            verb = "Continuing" if self._reads_data and len(self.data.train) else "Using"
            say(f"{verb} the adapter in {self._adapter.folder}, on {self._base.name}.")
            return self._adapter.continued(model, self.recipe.model, self.task.head, self.tokenizer)
        return model

    def with_adapters(self, model: PreTrainedModel) -> PreTrainedModel:
        if self.recipe.model.lora and not hasattr(model, "peft_config"):
            model.packtune_lora = self.recipe.model.lora  # a notebook may pass it again, with other settings
        saved = self._built.adapter
        return adapted(model, self.recipe.model, self.task.head, self.tokenizer, self.trained_stops, saved)

    def seed_step(self, step: int) -> None:
        """This makes dropout and hooks' random numbers the same in a resumed run, with no generator state to store."""
        if step == 0:  # new weights, which all ranks draw alike
            return set_seed(self.recipe.seed % 2**32)
        set_seed(int(np.random.SeedSequence([self.recipe.seed, step, self.mesh.rank]).generate_state(1)[0]))

    def objective(self, annotator: Annotator | None) -> Objective:
        return Objective(
            token_loss=self.own_hook("token_loss") or self.task.token_loss,
            sample_loss=self.own_hook("sample_loss") or self.task.sample_loss,
            predict=self.task.predict,
            group_size=self.task.schema.group_size,
            prediction_width=self.task.prediction_width,
            annotator=annotator,
        )

    def groups(self, steps: int | None = None) -> Iterator[Sequence[Sample]]:
        """The groups of samples in the first `steps` steps; by default, all that the run trains or evaluates on."""
        size = self.task.schema.group_size
        drawn = islice(self.steps, self.order.covering_steps if steps is None else steps)
        for step in drawn:
            yield from (step.samples[start : start + size] for start in range(0, len(step.samples), size))
        if steps is None:
            for held in self.data.evals.values():
                yield from ([held[start + n] for n in range(size)] for start in range(0, len(held), size))
