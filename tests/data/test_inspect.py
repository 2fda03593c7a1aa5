"""What `inspect` prints, against numbers worked out by hand."""

import json
from types import SimpleNamespace

import tiny
from prepared import END, chatml, config, jsonl, recipe

from trainer.commands.inspect import inspect
from trainer.data.batching.order import Order
from trainer.data.prepare import prepare
from trainer.tasks import Task


def printed(capsys, path, as_json, **settings):
    settings, tokenizer = recipe(path=path, **settings), tiny.tokenizer()
    data = prepare(settings, tokenizer, config())
    order = Order(data.train, settings)
    inspect(SimpleNamespace(recipe=settings, task=Task(settings), tokenizer=tokenizer, data=data, order=order), as_json)
    output = capsys.readouterr().out
    return json.loads(output) if as_json else output


def test_json_has_the_counts_and_the_first_samples(tmp_path, capsys):
    path = jsonl(tmp_path / "a.jsonl", [{"question": f"é {n}", "answer": "two , three"} for n in range(25)])
    report, tokenizer = printed(capsys, path, True, samples_per_step=10), tiny.tokenizer()
    texts = [chatml("user", f"é {n}", "assistant", "two , three") for n in range(25)]
    assert [report[key] for key in ("records", "samples", "truncated", "dropped", "steps")] == [25, 25, 0, 0, 3]
    assert report["tokens"] == sum(map(len, tokenizer(texts)["input_ids"]))
    assert report["target_tokens"] == 25 * len(tokenizer("two , three" + END)["input_ids"])
    assert sum(row["samples"] for row in report["histogram"]) == 25
    assert report["examples"] == [
        {"source": f"{path}:{n + 1}", "text": texts[n], "trained": ["two , three" + END]} for n in range(20)
    ]


def test_padding_and_shared_tokens_of_each_mode(tmp_path, capsys):
    records = [{"input_ids": [7] * 20 + [last] * length} for last, length in ((8, 5), (9, 10))]
    report = printed(capsys, jsonl(tmp_path / "a.jsonl", records), True, max_length=40)
    assert report["layouts"]["modes"] == {
        "pack": {"padding_tokens": 0, "shared_tokens": 20},
        "pad_to_longest": {"padding_tokens": 5, "shared_tokens": 0},
        "pad_to_max": {"padding_tokens": 25, "shared_tokens": 0},
    }


def test_the_text_shows_what_is_trained_and_stays_text(tmp_path, capsys):
    path = jsonl(tmp_path / "a.jsonl", [{"question": "[bold]one\x1b[2J :smile:", "answer": "two"}])
    output = printed(capsys, path, False, eval_path=path)
    assert r"[bold]one\x1b[2J :smile:" in output and "\x1b" not in output
    assert f"[[two{END}]]" in output and "also in the training data: 1" in output
