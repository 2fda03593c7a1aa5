"""A small text classifier: accelerate launch recipes/classify.py --data.path train.csv --data.eval_path test.csv"""

from trainer import ModelConfig, OptimConfig, Recipe, main

recipe = Recipe(
    output_dir="runs/classify",
    task="classify",
    model=ModelConfig(name="sentence-transformers/all-MiniLM-L6-v2"),
    optim=OptimConfig(lr=3e-4),
)

if __name__ == "__main__":
    main(recipe)
