"""Learning from a reward: accelerate launch recipes/grpo.py

The model is asked for the drink in a café order, and rewarded for naming it in few words. It never sees an answer.
"""

from pathlib import Path

from trainer import (
    BatchConfig,
    DataConfig,
    GenerateConfig,
    ModelConfig,
    OptimConfig,
    Recipe,
    TrainConfig,
    Trainer,
    main,
)


class DrinkTrainer(Trainer):
    def render(self, record):
        order = record["messages"][0]["content"]
        return super().render({"question": f"{order}\n\nWhich drink is ordered? Answer with its name alone."})

    def score(self, answer, record):
        ticket = record["messages"][1]["content"]  # such as "TICKET 2 x latte, small, table"
        drink = ticket.partition(" x ")[2].partition(",")[0]
        return {"named": float(drink in answer.lower()), "brevity": -0.1 * len(answer.split())}


recipe = Recipe(
    output_dir="runs/grpo",
    task="grpo",
    model=ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=DataConfig(path=str(Path(__file__).parent / "examples" / "orders.jsonl"), eval_fraction=0.18),
    batch=BatchConfig(samples_per_step=4),
    optim=OptimConfig(lr=1e-5),
    train=TrainConfig(max_steps=20),
    generate=GenerateConfig(max_tokens=12),
)

if __name__ == "__main__":
    main(recipe, DrinkTrainer)
