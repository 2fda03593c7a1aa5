"""The model as a task sees it between steps: it can be asked for answers, and they can be scored."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from trainer.batch import Sample
from trainer.errors import UserError
from trainer.generate.completion import ParsedCompletion
from trainer.generate.question import Question
from trainer.generate.sampler import Answer, Sampler
from trainer.generate.scorers import Scorer
from trainer.parallel.mesh import Mesh


@dataclass(frozen=True)
class Policy:
    sampler: Sampler
    scorer: Scorer
    tokenizer: PreTrainedTokenizerBase
    mesh: Mesh

    def text(self, answer: Answer, question: Question | None = None) -> ParsedCompletion:
        """Without `question`, the answer is taken to follow the chat template's default generation prompt."""
        if question is None:
            return self.scorer.parser.parse_tokens(answer)
        return self.scorer.parser.parse_tokens(answer, question.prompt, question.tool_names)

    def prompt_text(self, prompt: Sample) -> str:
        return self.tokenizer.decode(prompt.input_ids.tolist(), skip_special_tokens=True)

    def scores(self, texts: Sequence[str], questions: Sequence[Question]) -> list[dict[str, float]]:
        """Each is scored on one rank, so all ranks agree even where a scorer is random, or runs into a time limit."""
        size = self.mesh.size
        failure = None
        try:
            mine = [self.scorer(texts[index], questions[index]) for index in range(self.mesh.rank, len(texts), size)]
        except Exception as error:  # a user's code; the other ranks must not be left waiting
            failure = error
            mine = []
        problems = self.mesh.all_gather(failure and " ".join([str(failure), *getattr(failure, "__notes__", [])]))
        if failure:
            raise failure
        if problem := next(filter(None, problems), None):
            raise UserError(f"Scoring failed on another rank: {problem}")
        shares = self.mesh.all_gather(mine)
        return [shares[index % size][index // size] for index in range(len(texts))]
