"""Low-rank adapters on every linear layer: accelerate launch recipes/lora.py --data.path chats.jsonl"""

from trainer import LoraConfig, ModelConfig, Recipe, main

recipe = Recipe(
    output_dir="runs/lora",
    model=ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct", lora=LoraConfig(rank=16)),
)

if __name__ == "__main__":
    main(recipe)
