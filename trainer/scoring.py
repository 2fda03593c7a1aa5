"""How a `Trainer` evaluates: on the engine that trains, or on one that is built only to score."""

import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from trainer.batch import Sample
from trainer.checkpoint.export_metadata import ExportMetadata
from trainer.checkpoint.reference_scores import StoredReference, find_initial_model, hash_samples
from trainer.console import say
from trainer.engine.assemble import build_engine, place_model
from trainer.engine.engine import SCORED_GROUPS, Engine
from trainer.evaluation import require_metric
from trainer.inputs import NEEDS_EVALUATION
from trainer.model.adapter import SavedAdapter
from trainer.model.load import compute_dtype
from trainer.model.peft_methods import require_runnable_adapters
from trainer.recipe import LoraConfig, require
from trainer.state import Evaluation
from trainer.wiring import Wiring


class Scoring(Wiring):
    _evaluated = Evaluation()  # by the last call of `run_evaluator`
    _has_reference_scores = False

    @abstractmethod
    def evaluate(self) -> dict[str, Any]: ...

    def evaluation(self) -> Evaluation:
        """With the metrics of `evaluate`, which a subclass may have changed."""
        self._evaluated = Evaluation()
        metrics = {name: value for name, value in self.evaluate().items() if name != "step"}
        if asked := self.recipe.train.best_by:
            require_metric("eval_" + asked.removeprefix("eval_"), list(metrics))
        return replace(self._evaluated, metrics=metrics)

    def run_evaluator(self) -> Evaluation:
        evaluator = self.evaluator
        require(self.data.evals, f"Evaluating {NEEDS_EVALUATION}")
        if self._finished:
            self._load_result(self._finished, steps=None)
        if hasattr(self, "engine"):
            self._evaluated = evaluator(self.engine, self.sampler)
        else:
            if not self._has_training_data and self._ready_model is None:
                self.load_reference_scores()
            with self.scoring_engine() as engine:
                self._evaluated = evaluator(engine, self.sampler_of(engine))
        return self._evaluated

    def load_reference_scores(self, reference_name: str | None = None) -> None:
        """Makes `reference_name`, by default the model that `model.name` was trained from, the task's reference."""
        if self._has_reference_scores or not self.task.uses_reference or self.task.on_policy:
            return
        self._has_reference_scores = True
        model = self.recipe.model
        metadata = ExportMetadata.load(model.name, model.revision)
        samples = [sample for eval_samples in self.data.evals.values() for sample in eval_samples]
        if not reference_name and metadata and (log_probs := metadata.reference_log_probs.get(hash_samples(samples))):
            self.task.reference = StoredReference(samples, log_probs)
            return
        if reference_name:
            reference = replace(model, name=reference_name, revision=None)
        elif initial_model := find_initial_model(model, metadata):
            reference = initial_model
        else:
            say(f"{model.name} is not an export, so it is its own reference model. --reference names another.")
            return
        say(f"Comparing with the reference model {reference.name}.")
        lora = LoraConfig() if model.quantize or model.precision == "fp8" else None  # new adapters change no output
        if SavedAdapter.named(reference.name, reference.revision):
            lora = None
        reference = replace(reference, tokenizer=self.tokenizer.name_or_path, lora=lora, use_export_settings=False)
        reference_trainer = type(self)(replace(self.recipe, model=reference))
        reference_trainer.data = self.data
        reference_trainer.scratch = self.scratch
        with reference_trainer.scoring_engine():  # writes the scores to the scratch directory
            pass

    @cached_property
    def scratch(self) -> tempfile.TemporaryDirectory:
        """For what a task notes of a model that does not train, which must not reach a run's folder."""
        return tempfile.TemporaryDirectory()

    @contextmanager
    def scoring_engine(self) -> Iterator[Engine]:
        """For the evaluation data, when nothing trains."""
        samples = [sample for held in self.data.evals.values() for sample in held]
        size = self.task.schema.group_size
        groups = (samples[start : start + size] for start in range(0, len(samples), size))
        with self.untrained_engine(samples, takes_loss=True) as engine:
            recipe = self.task.recipe
            self.task.recipe = replace(recipe, output_dir=self.scratch.name)
            try:
                self.task.start(engine, groups)
            finally:
                self.task.recipe = recipe
            yield engine

    @contextmanager
    def untrained_engine(self, samples: Sequence[Sample], takes_loss: bool = False) -> Iterator[Engine]:
        """Planned for samples like these, with no memory for training. A ready model can still be trained later."""
        ready = self._ready_model is not None
        recipe = self._running_recipe
        recipe = replace(recipe, model=replace(recipe.model, compile=False, activation_checkpointing=False))
        if ready:  # it cannot be sharded twice
            recipe = replace(recipe, parallel=replace(recipe.parallel, sharding="ddp"))
        self.seed_step(0)
        self.model = model = self.build_model()
        require_runnable_adapters(model)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        was_training = model.training
        try:
            self.task.prepare_model(model, self.tokenizer, self.classes)
            # Frozen weights are cast to the dtype of the work, which would cost a ready model its digits.
            if not ready or model.dtype == compute_dtype(recipe.model.precision, self.mesh.device):
                model.requires_grad_(False)
            if takes_loss:
                processor = self.data_processor
            else:
                processor = self.processor if any(sample.pictures for sample in samples) else None
            placed = place_model(model, self.task.head, recipe, self.mesh, own_optimizer=True, processor=processor)
            model.eval()
            some = samples[: SCORED_GROUPS * self.task.schema.group_size]
            longest = self.longest if takes_loss else max(map(len, samples))
            objective = self.objective(self.task.annotator(placed.network, self.mesh, longest) if takes_loss else None)
            pad_token = self.tokenizer.pad_token_id or 0
            with build_engine(placed, objective, None, recipe, self.mesh, longest, [some], pad_token) as engine:
                yield engine
        finally:
            model.train(was_training)
            for parameter in trainable:
                parameter.requires_grad_(True)
            self.model = model if ready else None
