"""How long a checkpoint holds training up, saved in the background and blocking.

    python benchmarks/save_stall.py --folder runs

The model has SmolLM2-135M's shape, with random weights. `--folder` must be on the disk to be measured.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in (".", "tests", "tests/run"))

import tiny
from runs import make_recipe

from trainer import Trainer
from trainer.run.claim import claimed
from trainer.run.run import Run

SHAPE = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True, "initializer_range": 0.02}
# A save is scheduled but never reached, so the run prepares for one and the script does the saving.
SETTINGS = {"train__epochs": 1000, "checkpoint__every": 999, "checkpoint__keep": 1, "optim__lr": 1e-5}
STEPS = 3  # timed after each save


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def measure(trainer, run, repeats):
    def steps():
        for _ in range(STEPS):
            run.log_step(trainer.train_step())
            run.end_step(stopping=False)

    steps()
    run.save(False)  # also waits for those preparations
    times = {name: [] for name in ("blocking", "steps", "background", "steps while writing")}
    for _ in range(repeats):
        times["blocking"].append(seconds(run.save, False))
        times["steps"].append(seconds(steps))
        times["background"].append(seconds(run.save, True))
        times["steps while writing"].append(seconds(steps))
        run.saver.wait()
        steps()
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    os.makedirs(options.folder, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        recipe = make_recipe(Path(scratch).resolve(), **SETTINGS)
        os.environ["PACKTUNE_CACHE"] = f"{scratch}/cache"
        trainer = Trainer(recipe, model=tiny.model(**SHAPE, **HEADS))
        with claimed(trainer.job()) as claim, Run(claim, trainer.set_up(claim=claim), trainer.evaluation) as run:
            times = measure(trainer, run, options.repeats)
        size = sum(path.stat().st_size for path in run.folder.checkpoints.rglob("*.safetensors"))
    median = {name: statistics.median(values) for name, values in times.items()}
    print(f"A checkpoint of {size / 2**30:.2f} GiB from {trainer.mesh.device.type}; medians of {options.repeats}:")
    print(f"  a blocking save takes {median['blocking']:.2f} s")
    for name, stall in {"a background save": median["background"], "the first one": times["background"][0]}.items():
        print(f"  {name} stalls training for {stall:.2f} s, {stall / median['blocking']:.0%} of that")
    print(f"  the next {STEPS} steps take {median['steps while writing']:.2f} s, and otherwise {median['steps']:.2f} s")


if __name__ == "__main__":
    main()
