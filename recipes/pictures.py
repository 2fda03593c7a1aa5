"""Adapters for a model that reads pictures.

python recipes/examples/circles.py circles
accelerate launch recipes/pictures.py --data.path circles/train.jsonl --data.eval_path circles/test.jsonl
"""

from trainer import BatchConfig, GenerateConfig, LoraConfig, ModelConfig, Recipe, main

recipe = Recipe(
    output_dir="runs/pictures",
    model=ModelConfig(
        name="HuggingFaceTB/SmolVLM-256M-Instruct",
        lora=LoraConfig(rank=16),
        # One tile of 64 tokens for a picture, and not up to 17. Documents and small print need the tiles.
        image_processor={"do_image_splitting": False},
    ),
    batch=BatchConfig(samples_per_step=8),
    generate=GenerateConfig(max_tokens=64),
)

if __name__ == "__main__":
    main(recipe)
