"""One sample a row, every row the same length: accelerate launch recipes/pad_to_max.py --data.path chats.jsonl"""

from trainer import BatchConfig, ModelConfig, Recipe, main

recipe = Recipe(
    output_dir="runs/pad_to_max",
    model=ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    batch=BatchConfig(mode="pad_to_max", max_length=512),
)

if __name__ == "__main__":
    main(recipe)
