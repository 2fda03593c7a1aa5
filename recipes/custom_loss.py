"""A subclass with its own loss: accelerate launch recipes/custom_loss.py --data.path chats.jsonl"""

from trainer import ModelConfig, Recipe, Trainer, main


class FocalTrainer(Trainer):
    """Spends less of the gradient on tokens that the model already predicts well."""

    def token_loss(self, logits, targets):
        losses = super().token_loss(logits, targets)
        return (1 - (-losses).exp()) ** 2 * losses


recipe = Recipe(output_dir="runs/custom_loss", model=ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"))

if __name__ == "__main__":
    main(recipe, FocalTrainer)
