"""Prompts and rewards for the GRPO workloads."""

import csv
import json
import random
from pathlib import Path

QUEUES = {"card_arrival": "delivery", "exchange_rate": "exchange", "change_pin": "pin", "request_refund": "refund"}
WHICH_QUEUE = "Which queue is this for: delivery, exchange, pin or refund? Answer with one word."
SUMS = 512

Record = dict[str, str]  # a question and its answer


def prompts(name: str, source: Path | None) -> list[Record]:
    if name == "queues":
        with source.open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["category"] in QUEUES]
        return [_record(f"{row['text'].strip()}\n\n{WHICH_QUEUE}", QUEUES[row["category"]]) for row in rows]
    if name == "gsm8k":
        rows = map(json.loads, source.read_text().splitlines())
        return [_record(row["question"], row["answer"].partition("#### ")[2]) for row in rows]
    draw = random.Random(0)
    terms = (draw.sample(range(100), 20) for _ in range(SUMS))
    return [_record(f"What is {' + '.join(map(str, numbers))}?", str(sum(numbers))) for numbers in terms]


def _record(question: str, answer: str) -> Record:
    return {"question": question, "answer": answer}


def reward(name: str, text: str, answer: str) -> float:
    """For the one right queue; or for the right number, and a little for brevity."""
    if name == "queues":
        return float([queue for queue in QUEUES.values() if queue in text.lower()] == [answer])
    return float(answer in text) - len(text) / 1000
