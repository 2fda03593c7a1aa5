"""How fast data is prepared.

    python benchmarks/prepare.py rate --data gsm8k_train.jsonl    rows a second, beside TRL's SFTTrainer
    python benchmarks/prepare.py scale                            time and memory for a million short rows

Each measurement runs in a fresh process with an empty cache. It covers reading the file through to samples ready
for training, and leaves out imports and loading the tokenizer.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

Result = dict[str, float]


def ours(model: str, path: str, cache: str) -> Result:
    os.environ["PACKTUNE_CACHE"] = cache
    from trainer.data.prepare import prepare
    from trainer.data.render.tokenizer import load_config, load_tokenizer
    from trainer.recipe import DataConfig, ModelConfig, Recipe

    recipe = Recipe(model=ModelConfig(name=model), data=DataConfig(path=path))
    tokenizer = load_tokenizer(recipe)
    config = load_config(recipe.model)
    start = time.perf_counter()
    data = prepare(recipe, tokenizer, config)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"seconds": seconds, "tokens": data.counts.tokens, "gib": peak}


def theirs(model: str, path: str, cache: str, processes: int | None) -> Result:
    import datasets
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(model)
    tiny = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=8,
        num_attention_heads=1,
        num_hidden_layers=1,
    )
    network = AutoModelForCausalLM.from_config(tiny)
    settings = SFTConfig(cache, use_cpu=True, bf16=False, max_length=None, dataset_num_proc=processes, report_to=[])

    def seconds_for(rows: Callable[[], Any]) -> tuple[float, Any]:
        start = time.perf_counter()
        built = SFTTrainer(network, settings, train_dataset=rows(), processing_class=tokenizer)
        return time.perf_counter() - start, built.train_dataset

    # A first, tiny run takes the trainer's own imports out of the measurement.
    seconds_for(lambda: datasets.Dataset.from_list([json.loads(Path(path).read_text().partition("\n")[0])] * 2))
    seconds, prepared = seconds_for(lambda: datasets.Dataset.from_json(path, cache_dir=cache))
    return {"seconds": seconds, "tokens": sum(map(len, prepared["input_ids"]))}


def alone(work: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def as_chat(question: str, answer: str) -> str:
    return json.dumps({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})


def rate(options: argparse.Namespace, folder: Path) -> None:
    records = [json.loads(line) for line in Path(options.data).read_text(encoding="utf-8").splitlines()]
    lines = [json.dumps(r) if "messages" in r else as_chat(r["question"], r["answer"]) for r in records]
    path = folder / "rows.jsonl"
    cores = len(os.sched_getaffinity(0))
    path.write_text("\n".join(lines))
    contenders: dict[str, tuple[Any, ...]] = {
        "packtune": (ours,),
        "TRL": (theirs, None),
        f"TRL, dataset_num_proc={cores}": (theirs, cores),
    }
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for _ in range(options.repeats):
        for name, (work, *more) in contenders.items():
            results[name].append(alone(work, options.model, str(path), tempfile.mkdtemp(dir=folder), *more))
    rates = {name: len(lines) / statistics.median(run["seconds"] for run in runs) for name, runs in results.items()}
    for name, runs in results.items():
        print(f"{name:28}{rates[name]:10,.0f} rows/s{runs[0]['tokens']:14,} tokens")
    print(
        f"ratio to TRL's best: {rates.pop('packtune') / max(rates.values()):.2f} ({len(lines):,} rows, {cores} cores)"
    )


def scale(options: argparse.Namespace, folder: Path) -> None:
    numbers = random.Random(0)
    for rows in (options.rows // 10, options.rows):
        path = folder / f"{rows}.jsonl"
        with path.open("w") as file:
            for _ in range(rows):
                first = numbers.randrange(10**6)
                second = numbers.randrange(10**6)
                print(as_chat(f"What is {first} plus {second}?", f"It is {first + second}."), file=file)
        cold, warm = (alone(ours, options.model, str(path), str(folder / "cache")) for _ in range(2))
        print(
            f"{rows:10,} rows: {cold['seconds']:.1f} s ({rows / cold['seconds']:,.0f} rows/s), "
            f"peak {cold['gib']:.2f} GiB, reopened in {warm['seconds']:.2f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["rate", "scale"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", help="for rate: JSON Lines of messages, or of question and answer")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    if options.check == "rate" and not options.data:
        parser.error("rate needs --data")
    with tempfile.TemporaryDirectory() as scratch:
        {"rate": rate, "scale": scale}[options.check](options, Path(scratch))
