"""Packed fine-tuning of all weights: accelerate launch recipes/sft.py --data.path chats.jsonl"""

from pathlib import Path

from trainer import BatchConfig, DataConfig, ModelConfig, Recipe, main

recipe = Recipe(
    output_dir="runs/sft",
    model=ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=DataConfig(path=str(Path(__file__).parent / "examples" / "orders.jsonl")),
    batch=BatchConfig(mode="pack", samples_per_step=32),
)

if __name__ == "__main__":
    main(recipe)
