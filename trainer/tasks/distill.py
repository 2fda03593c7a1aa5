"""Distillation: the model learns a teacher's whole distribution over each next token."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn.functional import kl_div
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from trainer.batch import Sample, Step
from trainer.data.lengths import context_length
from trainer.data.pictures.processor import Processor, placeholder_of
from trainer.data.prepare import Data
from trainer.data.render.tokenizer import load_config, load_tokenizer
from trainer.engine.annotator import Annotator
from trainer.engine.teacher import load_teacher
from trainer.errors import UserError
from trainer.generate.sampler import Answer
from trainer.model.adapter import SavedAdapter
from trainer.model.network import Network
from trainer.parallel.mesh import Mesh
from trainer.recipe import DataConfig, ModelConfig, Recipe, require
from trainer.tasks import on_policy
from trainer.tasks.policy import Policy
from trainer.tasks.prompts import Prompts
from trainer.tasks.task import Task


class Distill(Task):
    name = "distill"
    _teacher_vocabulary_size: int  # set with the annotator

    def __init__(self, recipe: Recipe, adapters: bool = False) -> None:
        require(recipe.distill.teacher, "Task distill needs a teacher: give --distill.teacher, a name or a folder.")
        self.on_policy = recipe.distill.on_policy
        if self.on_policy:
            self.schema = Prompts()
            self.cuts_samples = False
            self.keeps_dropout = False
            on_policy.temperature(recipe)
        super().__init__(recipe, adapters)
        self._teacher = ModelConfig(
            recipe.distill.teacher,
            trust_remote_code=recipe.model.trust_remote_code,
            image_processor=recipe.model.image_processor,
            picture_cache_gib=recipe.model.picture_cache_gib,
        )
        self._teacher_adapter = SavedAdapter.named(recipe.distill.teacher)
        if self._teacher_adapter:
            self._teacher = self._teacher_adapter.base(self._teacher)

    def adapt(self, config: PretrainedConfig, data: Data | None) -> None:
        if data and data.has_pictures and placeholder_of(load_config(self._teacher)) != placeholder_of(config):
            raise UserError(
                f"The data has pictures, and distill.teacher {self._teacher.name} does not see as the student does. "
                "Choose a teacher of the student's family."
            )

    def check(self, tokenizer: PreTrainedTokenizerBase, longest: int, scored: bool) -> None:
        """Embeddings may differ by their padding, but each id must mean the same token to both models."""
        name = self._teacher.name
        theirs = load_tokenizer(replace(self.recipe, model=self._teacher, data=DataConfig()), None, self.schema)
        known = theirs.get_vocab()
        differing = sorted((id_, token) for token, id_ in tokenizer.get_vocab().items() if known.get(token) != id_)
        if differing:
            raise UserError(
                f"distill.teacher {name} has another vocabulary: {len(differing):,} of the student's tokens, such as "
                f"{differing[0][1]!r}, are missing or have other ids. Choose a teacher with the student's tokenizer."
            )
        context = context_length(load_config(self._teacher))
        problem = f"distill.teacher {name} has {context:,} positions, and a sample {longest:,}"
        require(longest <= context, f"{problem}. Lower batch.max_length, or generate.max_tokens on policy.")

    def annotator(self, network: Network, mesh: Mesh, longest: int) -> Annotator:
        processor = None
        if network.vision:
            processor = Processor(self._teacher, load_config(self._teacher), network.vision.processor.tokenizer)
        share_prefixes = self.recipe.batch.share_prefixes
        teacher = load_teacher(
            self._teacher, network.dtype, mesh, longest, share_prefixes, processor, self._teacher_adapter
        )
        self._teacher_vocabulary_size = teacher.passes.network.config.vocab_size
        return teacher

    def token_loss(self, logits: Tensor, targets: Tensor, teacher: Tensor) -> Tensor:  # type: ignore[override]
        vocabulary = min(logits.shape[1], teacher.shape[1])  # the rest is padding
        student = logits[:, :vocabulary].log_softmax(-1)
        teacher = teacher[:, :vocabulary].float().log_softmax(-1)
        if self.on_policy:
            return kl_div(teacher, student, reduction="none", log_target=True).sum(-1)  # KL(student ‖ teacher)
        return kl_div(student, teacher, reduction="none", log_target=True).sum(-1)  # KL(teacher ‖ student)

    def expected(self, drawn: Step) -> Sequence[Sample]:
        return on_policy.at_full_length(self.recipe, drawn.samples, 1) if self.on_policy else drawn.samples

    def step(self, drawn: Step, number: int, policy: Policy) -> Step:
        if not self.on_policy:
            return drawn
        samples, answers = self._answered(drawn.samples, number, policy)
        return Step(samples, self.target_weights(samples), on_policy.answer_metrics(answers))

    def evaluated(self, samples: Sequence[Sample], policy: Policy) -> Sequence[Sample]:
        """On policy, each evaluation draws its answers with the same random numbers."""
        return self._answered(samples, 0, policy)[0] if self.on_policy else samples

    def _answered(self, prompts: Sequence[Sample], step: int, policy: Policy) -> tuple[list[Sample], list[Answer]]:
        answers = policy.sampler(on_policy.requests(self.recipe, prompts, step, 1))
        pairs = zip(prompts, answers, strict=True)
        return [on_policy.answered(prompt, self._truncate_at_padding(answer)) for prompt, answer in pairs], answers

    def _truncate_at_padding(self, answer: Answer) -> np.ndarray:
        """Ends a completion at its first token from the student's vocabulary padding, which the teacher cannot embed.

        That position remains a target, with id 0: the loss reads both distributions there, and never the id.
        """
        padding_indices = np.flatnonzero(answer.tokens >= self._teacher_vocabulary_size)
        return np.append(answer.tokens[: padding_indices[0]], 0) if len(padding_indices) else answer.tokens
