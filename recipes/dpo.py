"""Training on chosen and rejected answers: accelerate launch recipes/dpo.py --data.path pairs.jsonl"""

from trainer import DpoConfig, LoraConfig, ModelConfig, Recipe, main

recipe = Recipe(
    output_dir="runs/dpo",
    task="dpo",
    model=ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct", lora=LoraConfig(rank=16)),
    dpo=DpoConfig(beta=0.1),
)

if __name__ == "__main__":
    main(recipe)
