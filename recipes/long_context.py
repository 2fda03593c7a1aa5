"""Each row sharded over two ranks.

accelerate launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 recipes/long_context.py --data.path book.txt
"""

from trainer import BatchConfig, ModelConfig, ParallelConfig, Recipe, main

recipe = Recipe(
    output_dir="runs/long_context",
    model=ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    batch=BatchConfig(samples_per_step=4),
    parallel=ParallelConfig(sequence=2),
)

if __name__ == "__main__":
    main(recipe)
