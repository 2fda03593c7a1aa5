"""Teaches a small chat model to turn café orders into kitchen tickets: accelerate launch recipes/quickstart.py"""

from pathlib import Path

from trainer import BatchConfig, DataConfig, GenerateConfig, ModelConfig, OptimConfig, Recipe, TrainConfig, main

recipe = Recipe(
    output_dir="runs/quickstart",
    model=ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=DataConfig(path=str(Path(__file__).parent / "examples" / "orders.jsonl"), eval_fraction=0.09),
    batch=BatchConfig(samples_per_step=8),
    optim=OptimConfig(lr=2e-4),
    train=TrainConfig(score="exact"),
    generate=GenerateConfig(max_tokens=32),
)

if __name__ == "__main__":
    main(recipe)
