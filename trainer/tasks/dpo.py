"""Direct preference optimisation. Samples come in pairs: the chosen answer, then the rejected one."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import logsigmoid

from trainer.batch import Sample
from trainer.tasks.schemas import Preferences
from trainer.tasks.task import Task


class Dpo(Task):
    name = "dpo"
    schema = Preferences()
    lr = 1e-6
    uses_reference = True
    cuts_samples = False
    metric_names = ("margin", "accuracy")

    def sample_loss(self, log_probs: Tensor, samples: Sequence[Sample]) -> dict[str, Tensor]:
        rewards = self.recipe.dpo.beta * (log_probs - self.reference(samples, log_probs.device))
        margin = rewards[0::2] - rewards[1::2]
        return {"loss": -logsigmoid(margin), "margin": margin, "accuracy": (margin > 0).float()}
