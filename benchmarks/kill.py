"""Kills a run with SIGKILL at random moments, runs it again, and compares it with the unbroken run, bit for bit.

    python benchmarks/kill.py --kills 50

The run saves at every step and keeps one checkpoint. Of two ranks, either or both are killed.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", TOKENIZERS_PARALLELISM="false")
sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in (".", "tests", "tests/run"))

from ranks import free_port
from runs import chats, make_recipe

from trainer import Trainer

PATIENCE = 120  # seconds


def rank_main(recipe, rank, size, port, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    Trainer(recipe).train()


def launch(recipe, size):
    """Forked, so that no launch pays for imports. Returns once the ranks have met and the folder is claimed."""
    fork, port, log = multiprocessing.get_context("fork"), free_port(), recipe.output_dir + ".log"
    ranks = [fork.Process(target=rank_main, args=(recipe, rank, size, port, log)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    while not os.path.exists(recipe.output_dir) and ranks[0].is_alive():
        time.sleep(0.001)
    return ranks


def ended(ranks):
    for rank in ranks:
        rank.join(PATIENCE)
    hung = [rank for rank in ranks if rank.is_alive()]
    for rank in hung:
        rank.kill()
    assert not hung, "A rank did not stop."
    return [rank.exitcode for rank in ranks]


def outcome(recipe, ranks):
    folder = Path(recipe.output_dir)
    assert not any(ended(ranks)), folder.with_suffix(".log").read_text()
    lines = [
        json.loads(line) | {"tokens_per_second": 0} for line in (folder / "metrics.jsonl").read_text().splitlines()
    ]
    return (folder / "final" / "model.safetensors").read_bytes(), lines


def trials(recipe, size, kills, draw):
    names = (replace(recipe, output_dir=f"{recipe.output_dir}-{size}-{number}") for number in range(10**6))
    ranks, began = launch(unbroken := next(names), size), time.monotonic()
    expected, seconds = outcome(unbroken, ranks), time.monotonic() - began
    killed = same = saving = 0
    while killed < kills:
        ranks = launch(trial := next(names), size)
        time.sleep(draw.uniform(0, seconds))
        for rank in draw.sample(ranks, draw.randint(1, size)):
            rank.kill()
        if any(ended(ranks)):  # or it had finished
            killed += 1
            saving += any(Path(trial.output_dir).glob("checkpoints/.step-*"))
            same += outcome(trial, launch(trial, size)) == expected
    print(f"{size} rank(s): {same} of {kills} ended as the unbroken run did; {saving} kills left a save half done.")
    return same == kills


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="For each number of ranks.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PACKTUNE_CACHE"], folder = f"{scratch}/cache", Path(scratch)
        settings = {"checkpoint__every": 1, "checkpoint__keep": 1, "train__epochs": 6, "train__eval_every": 4}
        recipe = make_recipe(folder, data__eval_path=chats(folder / "eval.jsonl", 3, 20), **settings)
        Trainer(replace(recipe, output_dir=f"{scratch}/warm")).train()  # imports what loads lazily
        draw = random.Random(options.seed)
        sys.exit(not all([trials(recipe, size, options.kills, draw) for size in (1, 2)]))


if __name__ == "__main__":
    main()
