"""Scores the model on the evaluation data: the loss, the task's metrics, and generated answers."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, chain

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from trainer.batch import Sample, Step
from trainer.console import say
from trainer.data.lengths import context_length
from trainer.data.prepare import Data
from trainer.engine.engine import SCORED_GROUPS, Engine, Scores
from trainer.errors import UserError
from trainer.generate.completion import CompletionParser, ParsedCompletion
from trainer.generate.local import LocalSampler
from trainer.generate.question import Question
from trainer.generate.sampler import Request
from trainer.generate.scorers import Scorer
from trainer.recipe import Recipe, require
from trainer.report import intervals
from trainer.report.progress import Counter
from trainer.state import Cases, Evaluation
from trainer.tasks.policy import Policy
from trainer.tasks.task import Task


def answer_all(
    sampler: LocalSampler,
    tokenizer: PreTrainedTokenizerBase,
    recipe: Recipe,
    questions: Sequence[Question],
    temperature: float,
) -> list[ParsedCompletion]:
    most = recipe.generate.max_tokens
    requests = [
        Request(asked.prompt, most, temperature, (recipe.seed, n), asked.pictures) for n, asked in enumerate(questions)
    ]
    counter = Counter("Answered", len(requests))
    answers = sampler(requests, lambda _index, _token, last: counter.advance(sampler.mesh.size if last else 0))
    if cut_off := sum(not answer.stopped for answer in answers):
        say(f"{cut_off:,} of {len(answers):,} answers were cut off (generate.max_tokens is {most:,}).")
    parser = CompletionParser(tokenizer)
    completions = [
        parser.parse_tokens(answer, question.prompt, question.tool_names)
        for answer, question in zip(answers, questions, strict=True)
    ]
    if unfinished_count := sum(completion.has_unfinished_reasoning for completion in completions):
        say(f"{unfinished_count:,} of {len(answers):,} completions end inside their reasoning, and have no content.")
    return completions


@dataclass(frozen=True)
class Evaluator:
    """Built before the weights load. All ranks call it, and get the same."""

    task: Task
    data: Data
    tokenizer: PreTrainedTokenizerBase
    scorer: Scorer
    questions: Mapping[str, list[Question]]  # by source; none without a scorer
    temperature: float

    def __call__(self, engine: Engine, sampler: LocalSampler) -> Evaluation:
        evaluation = Evaluation()
        policy = Policy(sampler, self.scorer, self.tokenizer, engine.mesh)
        if self.task.has_eval_loss and self.data.evals:
            sources = {name: self.task.evaluated(list(held), policy) for name, held in self.data.evals.items()}
            self._add_losses(evaluation, engine, sources)
        if any(self.questions.values()):
            self._add_scores(evaluation, sampler, policy, self._select_questions(context_length(engine.network.config)))
        return evaluation

    def known_metrics(self) -> list[str]:
        """Those that an evaluation will log. For the parts that a `score` hook names, it is tried on a reference."""
        means = ["loss"] if self.task.has_eval_loss else []
        names = list(self.task.metric_names) if self.task.has_eval_loss else []
        if first := next(chain(*self.questions.values()), None):
            means.append("score")
            if self.scorer.hook:
                names += [self._part_name(part) for part in self.scorer(first.reference or "", first)]
        if len(self.data.evals) > 1:
            names += [f"{mean}/{source}" for mean in means for source in self.data.evals]
        return [f"eval_{name}" for name in dict.fromkeys(means + names)]

    def _add_losses(self, evaluation: Evaluation, engine: Engine, sources: dict[str, Sequence[Sample]]) -> None:
        task = self.task
        size = task.schema.group_size
        samples = list(chain(*sources.values()))
        scores = _score(engine, samples)
        predictions = scores.predictions.numpy()

        def measure(groups: np.ndarray) -> dict[str, float]:
            rows = (groups[:, None] * size + np.arange(size)).flatten()
            some = [samples[row] for row in rows]
            step = Step(some, task.target_weights(some))
            metrics = engine.objective.metrics(scores.losses[rows], step, engine.mesh.device)
            return metrics | task.metrics(predictions[rows], some)

        groups = np.arange(len(samples) // size)
        ranges = intervals.METRIC_RANGES | {"loss": (0.0 if (scores.losses >= 0).all() else -math.inf, math.inf)}
        evaluation.add(measure(groups), intervals.jackknife(measure, len(groups), ranges))
        means = scores.losses / torch.from_numpy(task.target_counts(samples))
        if len(sources) > 1:
            for name, span in _spans(sources).items():
                evaluation.add({f"loss/{name}": measure(np.arange(span.start // size, span.stop // size))["loss"]})
        evaluation.losses = Cases("eval_loss", samples[::size], means[::size].tolist())
        evaluation.cases = evaluation.losses
        evaluation.review = asdict(task.review(predictions, samples))

        copies = np.array([sample.weight for sample in samples])
        for name, values in reversed(task.sample_metrics(predictions, samples).items()):  # the first one stays
            evaluation.add({}, {name: intervals.of_mean(values, copies, ranges.get(name))})
            evaluation.cases = Cases(f"eval_{name}", samples, values.tolist())

    def _select_questions(self, max_positions: int) -> dict[str, list[Question]]:
        """Omits the records that data preparation dropped, and the prompts that leave no position to generate."""
        selected = {}
        for name, questions in self.questions.items():
            if self.task.recipe.batch.mode != "blocks":  # a block names only the first of its records
                kept_sources = {sample.source for sample in self.data.evals.get(name, ())}
                questions = [question for question in questions if question.source in kept_sources]
            selected[name] = [question for question in questions if len(question.prompt) < max_positions]
            if omitted_count := len(questions) - len(selected[name]):
                say(f"{name}: {omitted_count:,} records are not scored: their prompts fill the model's context.")
        hint = "Shorten the prompts, or choose a model with a longer context."
        require(any(selected.values()), f"No evaluation prompt is shorter than {max_positions:,} tokens. {hint}")
        return selected

    def _add_scores(
        self, evaluation: Evaluation, sampler: LocalSampler, policy: Policy, sources: Mapping[str, list[Question]]
    ) -> None:
        questions = list(chain(*sources.values()))
        answers = answer_all(sampler, self.tokenizer, self.task.recipe, questions, self.temperature)
        scores = policy.scores(answers, questions)
        weights = np.array([question.weight for question in questions])
        for part in dict.fromkeys(chain(*scores)):
            rows = [row for row, score in enumerate(scores) if part in score]
            values = np.array([scores[row][part] for row in rows])
            name = self._part_name(part)
            mean = float(np.average(values, weights=weights[rows]))
            evaluation.add({name: mean}, {name: intervals.of_mean(values, weights[rows])})
        totals = [score["score"] for score in scores]
        for name, span in _spans(sources).items():
            if len(sources) > 1 and sources[name]:
                evaluation.add({f"score/{name}": float(np.average(totals[span], weights=weights[span]))})
        evaluation.cases = Cases("eval_score", questions, totals, answers)

    def _part_name(self, part: str) -> str:
        return f"score_{part}" if part in ("loss", *self.task.metric_names) else part


def require_metric(name: str, known: Sequence[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, 1, 0.8)
        cure = "Set train.score to get it" if name == "eval_score" else f"Choose from {', '.join(close or known)}"
        raise UserError(f"train.best_by is {name}, which this run's evaluation does not log. {cure}.")


def _spans(sources: Mapping[str, Sequence[object]]) -> dict[str, slice]:
    """Where each source lies when all are laid end to end."""
    ends = accumulate(map(len, sources.values()))
    return {name: slice(end - len(sources[name]), end) for name, end in zip(sources, ends, strict=True)}


def _score(engine: Engine, samples: list[Sample]) -> Scores:
    size = engine.objective.group_size
    counter = Counter("Evaluated", len(samples) // size)
    block = SCORED_GROUPS * size
    parts = []
    for start in range(0, len(samples), block):
        parts.append(engine.score(samples[start : start + block]))
        counter.advance(SCORED_GROUPS)
    return Scores(torch.cat([part.losses for part in parts]), torch.cat([part.predictions for part in parts]))
