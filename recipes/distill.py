"""A small model learns from a larger one's probabilities: accelerate launch recipes/distill.py"""

from pathlib import Path

from trainer import BatchConfig, DataConfig, DistillConfig, ModelConfig, OptimConfig, Recipe, main

recipe = Recipe(
    output_dir="runs/distill",
    task="distill",
    model=ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    distill=DistillConfig(teacher="HuggingFaceTB/SmolLM2-360M-Instruct"),
    data=DataConfig(path=str(Path(__file__).parent / "examples" / "orders.jsonl"), eval_fraction=0.09),
    batch=BatchConfig(samples_per_step=8),
    optim=OptimConfig(lr=5e-5),
)

if __name__ == "__main__":
    main(recipe)
