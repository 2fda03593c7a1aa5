"""Times `predict` against transformers' `pipeline`, and `evaluate` against TRL's, each in a process of its own.

    python benchmarks/inference.py --data FOLDER
    python benchmarks/inference.py stock --data FOLDER

A time runs from the model's folder and the data file to the results. Python's imports are not counted, and nothing
is prepared in advance. The pipelines get their texts sorted by length, in batches. Needs trl.
"""

import argparse
import csv
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline
from trl import SFTConfig, SFTTrainer
from workloads import SMOL, STOCK

import trainer.commands.evaluate  # imported here, so that neither side's imports are timed
import trainer.commands.predict  # noqa: F401
from trainer import main

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ANSWER_TOKENS = 32
EVALUATED = 128  # records of GSM8K's test set


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path: Path, records: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def prepare_banking77(data: Path, folder: Path) -> None:
    """The head is untrained, which changes no timing."""
    with open(data / "banking77_train.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    write_lines(folder / "data.jsonl", [{"text": row["text"].strip()} for row in rows])
    torch.manual_seed(0)
    names = dict(enumerate(sorted({row["category"] for row in rows})))
    AutoModelForSequenceClassification.from_pretrained(MINILM, id2label=names).save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder / "model")


def save_smol(folder: Path, template: str | None = None) -> None:
    AutoModelForCausalLM.from_pretrained(SMOL).save_pretrained(folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.save_pretrained(folder / "model")


def prepare_stock(data: Path, folder: Path) -> None:
    """With Qwen2.5's template, since SmolLM2's leaves tools out."""
    records = [record | {"messages": record["messages"][:-1]} for record in read_lines(data / STOCK)]
    write_lines(folder / "data.jsonl", records)
    save_smol(folder, (Path(find_spec("trl").origin).parent / "chat_templates" / "qwen2_5.jinja").read_text())


def prepare_gsm8k(data: Path, folder: Path) -> None:
    write_lines(folder / "data.jsonl", read_lines(data / "gsm8k_test.jsonl")[:EVALUATED])
    save_smol(folder)


def our_predictions(folder: Path) -> list[str]:
    flags = ["--model.name", folder / "model", "--data.path", folder / "data.jsonl", "--to", folder / "ours.jsonl"]
    main(arguments=["predict", *map(str, flags), "--generate.max_tokens", str(ANSWER_TOKENS)])
    return [line["prediction"] for line in read_lines(folder / "ours.jsonl")]


def our_loss(folder: Path) -> list[float]:
    flags = ["--model.name", folder / "model", "--data.eval_path", folder / "data.jsonl"]
    with redirect_stdout(StringIO()) as printed:
        main(arguments=["evaluate", "--json", *map(str, flags)])
    return [json.loads(printed.getvalue())["eval_loss"]]


def by_length(run: Any, texts: list[str], **options: Any) -> list[Any]:
    lengths = [len(ids) for ids in run.tokenizer(texts)["input_ids"]]
    order = sorted(range(len(texts)), key=lengths.__getitem__)
    results = dict(zip(order, run([texts[index] for index in order], **options), strict=True))
    return [results[index] for index in range(len(texts))]


def pipeline_labels(folder: Path) -> list[str]:
    classify = pipeline("text-classification", str(folder / "model"), device="cpu", dtype=torch.float32)
    texts = [record["text"] for record in read_lines(folder / "data.jsonl")]
    return [ranked[0]["label"] for ranked in by_length(classify, texts, batch_size=64, top_k=None)]


def pipeline_answers(folder: Path) -> list[str]:
    generate = pipeline("text-generation", str(folder / "model"), device="cpu", dtype=torch.float32)
    generate.tokenizer.padding_side = "left"
    texts = [
        generate.tokenizer.apply_chat_template(
            record["messages"], tools=record["tools"], add_generation_prompt=True, tokenize=False
        )
        for record in read_lines(folder / "data.jsonl")
    ]
    options = {"max_new_tokens": ANSWER_TOKENS, "do_sample": False, "return_full_text": False}
    return [answers[0]["generated_text"] for answers in by_length(generate, texts, batch_size=22, **options)]


def trl_loss(folder: Path) -> list[float]:
    """Sorted by length too. Its loss counts the line break after the end of a turn, and is a mean over batches."""
    records = sorted(read_lines(folder / "data.jsonl"), key=lambda record: len(record["question"] + record["answer"]))
    data = Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": record["question"]}],
                "completion": [{"role": "assistant", "content": record["answer"]}],
            }
            for record in records
        ]
    )
    model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    settings = SFTConfig(str(folder / "trl"), use_cpu=True, bf16=False, report_to=[], disable_tqdm=True)
    with redirect_stdout(StringIO()):
        return [SFTTrainer(model, settings, train_dataset=data.select([0]), eval_dataset=data).evaluate()["eval_loss"]]


@dataclass(frozen=True)
class Race:
    prepare: Callable[[Path, Path], None]
    ours: Callable[[Path], list[Any]]
    theirs: Callable[[Path], list[Any]]
    target: float


RACES = {
    "banking77": Race(prepare_banking77, our_predictions, pipeline_labels, target=2),
    "stock": Race(prepare_stock, our_predictions, pipeline_answers, target=3),
    "gsm8k": Race(prepare_gsm8k, our_loss, trl_loss, target=2),
}


def timed(work: Callable[[Path], list[Any]], folder: Path) -> tuple[float, list[Any]]:
    transformers.logging.set_verbosity_error()
    began = time.perf_counter()
    results = work(folder)
    return time.perf_counter() - began, results


def in_new_process(work: Callable[[Path], list[Any]], folder: Path) -> tuple[float, list[Any]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(timed, work, folder).result()


def agreement(ours: list[Any], theirs: list[Any]) -> str:
    if isinstance(ours[0], float):
        return f"loss {ours[0]:.3f} and {theirs[0]:.3f}"
    return f"{sum(one == other for one, other in zip(ours, theirs, strict=True)):,} of {len(ours):,} equal"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("races", nargs="*", default=list(RACES), help=f"Any of {', '.join(RACES)}. Default: all.")
    parser.add_argument("--data", type=Path, required=True, help="The folder with the data sets.")
    options = parser.parse_args()
    os.environ["ACCELERATE_USE_CPU"] = "true"
    print("| workload | packtune, s | peer, s | ratio | target | results |\n|---|---|---|---|---|---|")
    for name in options.races:
        race = RACES[name]
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["PACKTUNE_CACHE"] = str(Path(scratch, "cache"))
            race.prepare(options.data, Path(scratch))
            our_seconds, ours = in_new_process(race.ours, Path(scratch))
            their_seconds, theirs = in_new_process(race.theirs, Path(scratch))
        cells = [f"{our_seconds:.1f}", f"{their_seconds:.1f}", f"{their_seconds / our_seconds:.1f}", f"{race.target:g}"]
        print(f"| {name} | {' | '.join(cells)} | {agreement(ours, theirs)} |", flush=True)
