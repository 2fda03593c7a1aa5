"""Group relative policy optimisation: answers that score above their group's mean become more likely."""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from trainer.batch import Sample, Step
from trainer.console import say
from trainer.engine.annotator import Annotator, StartingModel
from trainer.engine.engine import Engine
from trainer.engine.loss import cross_entropy
from trainer.generate.question import question_of
from trainer.model.network import Network
from trainer.parallel.mesh import Mesh
from trainer.recipe import Recipe, require
from trainer.tasks import on_policy
from trainer.tasks.policy import Policy
from trainer.tasks.prompts import Prompts
from trainer.tasks.review import Review, Table
from trainer.tasks.task import Task

EPSILON = 1e-4  # keeps a group of nearly equal rewards from large advantages
IDLE_STEPS = 2  # without any signal, after which the run says so
SHOWN_GROUPS = 2


class Grpo(Task):
    name = "grpo"
    schema = Prompts()
    lr = 1e-6
    cuts_samples = False
    keeps_dropout = False  # the answers must come from the very model that trains on them
    on_policy = True
    has_eval_loss = False  # the score says all

    def __init__(self, recipe: Recipe, adapters: bool = False) -> None:
        super().__init__(recipe, adapters)
        self.uses_reference = recipe.grpo.beta > 0
        self._temperature = on_policy.temperature(recipe)
        self._idle_steps = 0
        self._shown: list[list[str | int | float]] = []

    def check(self, tokenizer: PreTrainedTokenizerBase, longest: int, scored: bool) -> None:
        cure = "Set train.score to exact, number or tool_call, or override score(answer, record)."
        require(scored, f"Task grpo needs a reward. {cure}")

    def annotator(self, network: Network, mesh: Mesh, longest: int) -> Annotator | None:
        return StartingModel(network, self._temperature) if self.uses_reference else None

    def start(self, engine: Engine, groups: Iterable[Sequence[Sample]]) -> None:
        """The answers do not exist yet, so the annotator scores them as they come."""

    def token_loss(  # type: ignore[override]
        self, logits: Tensor, targets: Tensor, advantage: Tensor, reference: Tensor | None = None
    ) -> Tensor:
        log_probs = -cross_entropy(logits if self._temperature == 1 else logits / self._temperature, targets)
        # On policy the probability ratio is 1, so there is nothing to clip. Its gradient is that of `log_probs`.
        losses = -advantage * (log_probs - log_probs.detach()).exp()
        if reference is None:
            return losses
        log_ratio = reference - log_probs
        return losses + self.recipe.grpo.beta * (log_ratio.exp() - log_ratio - 1)

    def expected(self, drawn: Step) -> list[Sample]:
        return on_policy.at_full_length(self.recipe, drawn.samples, self.recipe.grpo.answers)

    def step(self, drawn: Step, number: int, policy: Policy) -> Step:
        size = self.recipe.grpo.answers
        prompts = [prompt for prompt in drawn.samples for _ in range(size)]
        answers = policy.sampler(on_policy.requests(self.recipe, drawn.samples, number, size))
        questions = [question for question in map(question_of, drawn.samples) for _ in range(size)]
        completions = list(map(policy.text, answers, questions))
        scores = policy.scores(completions, questions)

        rewards = np.array([score["score"] for score in scores]).reshape(-1, size)
        has_signal = np.ptp(rewards, axis=1) > 0
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + EPSILON)
        samples = [
            on_policy.answered(prompt, answer.tokens, advantage=float(advantage))
            for prompt, answer, advantage in zip(prompts, answers, advantages.flat, strict=True)
        ]
        # Groups without signal count in the step's tokens. They add no gradient, unless the KL term gives them one.
        weights = self.target_weights(samples)
        trained = np.flatnonzero(has_signal.repeat(size) | self.uses_reference)

        metrics = {"reward": float(rewards.mean())}
        for part in dict.fromkeys(name for score in scores for name in score if name != "score"):
            metrics[f"reward/{part}"] = float(np.mean([score[part] for score in scores if part in score]))
        metrics |= on_policy.answer_metrics(answers)
        metrics["no_signal"] = 1 - float(has_signal.mean())
        self._note(number, drawn.samples, [completion.text for completion in completions], rewards, policy)
        return Step([samples[index] for index in trained], weights[trained], metrics)

    def _note(
        self, number: int, prompts: Sequence[Sample], texts: list[str], rewards: np.ndarray, policy: Policy
    ) -> None:
        """Keeps the groups whose rewards differ most for the report, and speaks up if none has differed yet."""
        size = self.recipe.grpo.answers
        self._shown = []
        for group in np.argsort(-np.ptp(rewards, axis=1), kind="stable")[:SHOWN_GROUPS]:
            for rank, member in enumerate(np.argsort(-rewards[group], kind="stable")):
                prompt = "" if rank else policy.prompt_text(prompts[group])
                self._shown.append([prompt, texts[group * size + member], float(rewards[group, member])])
        if self._idle_steps == number - 1 and not np.ptp(rewards, axis=1).any():
            self._idle_steps = number
        if self._idle_steps == number == IDLE_STEPS:
            say(
                f"All answers to a prompt have had the same reward so far (mean {rewards.mean():.3g}), so the model "
                "learns nothing. Give partial credit, raise generate.max_tokens, or fine-tune on some answers first."
            )

    def progress(self) -> Review:
        table = Table("Sampled answers", ["Prompt", "Answer", "Reward"], self._shown, "From the latest step.")
        return Review([table] if self._shown else [])
