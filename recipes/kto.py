"""A task of one's own: KTO, which learns from single answers marked as good or bad.

accelerate launch recipes/kto.py --data.path feedback.jsonl
"""

import torch

from trainer import Feedback, LoraConfig, ModelConfig, Recipe, Task, Trainer, main


class Kto(Task):
    """Kahneman-Tversky optimisation (Ethayarajh et al., 2024), with the reference point at zero.

    The paper estimates that point from the other answers of a micro-batch, which would tie the gradient to the layout.
    """

    name = "kto"
    schema = Feedback()  # keeps the answers whose label is false, and gives each sample the extra `desirable`
    lr = 1e-6
    uses_reference = True
    cuts_samples = False

    beta = 0.1
    desirable_weight = 1.0
    undesirable_weight = 1.0

    def sample_loss(self, log_probs, samples):
        desirable = log_probs.new_tensor([sample.extras["desirable"] for sample in samples]).bool()
        rewards = self.beta * (log_probs - self.reference(samples, log_probs.device))
        gains = torch.where(desirable, rewards, -rewards)
        weights = torch.where(desirable, self.desirable_weight, self.undesirable_weight)
        return {"loss": weights * (1 - gains.sigmoid()), "accuracy": (gains > 0).float()}


class KtoTrainer(Trainer):
    task_class = Kto


recipe = Recipe(
    output_dir="runs/kto",
    task="kto",
    model=ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct", lora=LoraConfig(rank=16)),
)

if __name__ == "__main__":
    main(recipe, KtoTrainer)
