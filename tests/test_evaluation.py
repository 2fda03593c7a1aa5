"""Evaluation, prediction and chat, against plain transformers on one record at a time."""

import io
import json
import os
from dataclasses import replace
from pathlib import Path

import exact
import numpy as np
import pytest
import tiny
import torch
import transformers
from ranks import on_ranks

from trainer import Trainer, UserError, main, wiring
from trainer.report import intervals

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
RECORDS = [{"question": f"What is {word}" + " plus" * n, "answer": WORDS[n % 2]} for n, word in enumerate(WORDS)]
MOST = 5


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def recipe(folder, **settings):
    usual = {
        "model__name": tiny.save(folder / "model") if "model__name" not in settings else None,
        "data__eval_path": write(folder / "held.jsonl", RECORDS),
        "generate__max_tokens": MOST,
        "optim__lr": 0.02,
        "train__max_steps": 12,
        "batch__samples_per_step": 6,
    }
    return exact.recipe(folder, RECORDS[:6], **usual | settings)


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def answer_by_hand(folder, turns):
    model, tokenizer = loaded(folder)
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    row = model.generate(**inputs, max_new_tokens=MOST, do_sample=False, eos_token_id=[0, 2], pad_token_id=0)[0]
    return tokenizer.decode(row[inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def asking(record, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    return [*opening, {"role": "user", "content": record["question"]}]


@torch.no_grad()
def by_hand(folder, system=None):
    model, tokenizer = loaded(folder)
    losses = []
    hits = []
    right = []
    for record in RECORDS:
        prompt = tokenizer.apply_chat_template(asking(record, system), add_generation_prompt=True, return_dict=False)
        answer = torch.tensor(tokenizer(record["answer"] + "<|im_end|>")["input_ids"])
        logits = model(input_ids=torch.tensor([prompt + answer.tolist()])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, answer, reduction="none").tolist()
        hits += (logits.argmax(1) == answer).tolist()
        right.append(answer_by_hand(folder, asking(record, system)).strip() == record["answer"])
    found = {"eval_loss": np.mean(losses), "eval_token_accuracy": np.mean(hits), "eval_score": np.mean(right)}
    return pytest.approx(found, abs=1e-4)


def scores(line):
    return {name: value for name, value in line.items() if name != "step"}


def command(*arguments, trainer=None):
    main(trainer=trainer, arguments=[*map(str, arguments), "--generate.max_tokens", str(MOST)])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACKTUNE_CACHE", str(folder / "cache"))
        patch.setenv("ACCELERATE_USE_CPU", "true")
        Trainer(recipe(folder, train__score="exact", data__system="Sum")).train()
    return folder


def test_a_run_scores_its_start_and_its_end(run):
    first, *_, last = lines_of(run / "run/metrics.jsonl")
    assert (first["step"], last["step"]) == (0, 12)
    assert scores(first) == by_hand(run / "model", "Sum")
    assert scores(last) == by_hand(run / "run/final", "Sum")
    assert last["eval_score"] > first["eval_score"]


def test_evaluate_gives_the_runs_scores_with_its_system_prompt(run, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--model.name", run / "run/final", "--data.eval_path", run / "held.jsonl", "--train.score", "exact"]
    command("evaluate", "--json", *flags)
    assert scores(json.loads(capsys.readouterr().out)) == by_hand(run / "run/final", "Sum")
    assert not list(tmp_path.iterdir())


def test_a_finished_run_evaluates_its_result(run):
    trainer = Trainer(recipe(run, model__name=str(run / "model"), train__score="exact", data__system="Sum"))
    last = trainer.train()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(last["eval_loss"], abs=1e-5)


def _on_a_rank(folder, recipes):
    found = [Trainer(settings).evaluate() for settings in recipes]
    flags = ["--data.path", folder / "held.jsonl", "--to", folder / "two.jsonl", "--parallel.sharding", "fsdp"]
    command("predict", "--model.name", folder / "run/final", *flags)
    return found


def test_two_ranks(run):
    base = recipe(run, model__name=str(run / "run/final"), train__score="exact", data__system="Sum")
    layouts = [exact.changed(base, parallel__sequence=2), exact.changed(base, parallel__sharding="fsdp")]
    expected = by_hand(run / "run/final", "Sum")
    for found in on_ranks(2, _on_a_rank, run, layouts):
        assert [scores(metrics) for metrics in found] == [expected, expected]
    answers = [answer_by_hand(run / "run/final", asking(record, "Sum")) for record in RECORDS]
    assert [line["prediction"] for line in lines_of(run / "two.jsonl")] == answers


@pytest.mark.parametrize("ready", [False, True])
def test_evaluating_first_leaves_training_as_it_was(tmp_path, ready):
    results = []
    for name in ("plain", "evaluated"):
        settings = recipe(tmp_path, output_dir=str(tmp_path / name), model__lora__rank=2, train__max_steps=2)
        trainer = Trainer(settings, tiny.model() if ready else None)
        if name == "evaluated":
            before = trainer.evaluate()
            assert not (tmp_path / name).exists()
        results.append(trainer.train()["eval_loss"])
    assert results[0] == results[1]
    assert before == pytest.approx(lines_of(tmp_path / "plain/metrics.jsonl")[0])


class Scripted(Trainer):
    """Is best at step 2, and from then on loses on the records about "two"."""

    def score(self, answer, record):
        return {
            "base": {0: 1, 1: 2, 2: 5}.get(self.step, 3),
            "two": -9 * (self.step > 1 and "two" in record["question"]),
        }


def test_best_by_patience_and_the_records_that_got_worse(tmp_path, capsys):
    Scripted(
        recipe(tmp_path, train__best_by="base", train__eval_every=1, train__patience=2, checkpoint__keep=1)
    ).train()
    last = lines_of(tmp_path / "run/metrics.jsonl")[-1]
    assert (last["step"], last["eval_base"], last["eval_score"]) == (4, 3, 3 - 9 / 8)
    assert "those of the best step, 2. Evaluation" in capsys.readouterr().err
    assert len(list((tmp_path / "run/checkpoints").iterdir())) == 2
    section = (tmp_path / "run/report.html").read_text().partition("Records that got worse")[2].partition("<h2>")[0]
    assert "1 of 8 records got worse" in section
    assert [number for number in range(1, 9) if f"held.jsonl:{number}<" in section] == [2]


def test_a_score_can_be_added_to_a_run_that_goes_on(tmp_path):
    Trainer(recipe(tmp_path, train__max_steps=2)).train()
    Trainer(recipe(tmp_path, model__name=str(tmp_path / "model"), train__max_steps=3, train__score="exact")).train()
    history = json.loads((tmp_path / "run/run.json").read_text())["record"]
    assert history["before"]["metrics"] == by_hand(tmp_path / "model")
    assert [line["step"] for line in lines_of(tmp_path / "run/metrics.jsonl") if "eval_loss" in line] == [0, 2, 3]


def test_held_out_records_are_the_ones_scored(tmp_path):
    asked = []

    class Watching(Trainer):
        def score(self, answer, record):
            asked.append(RECORDS.index(record) + 1)
            return 0

    trainer = Watching(recipe(tmp_path, data__eval_path=None, data__eval_fraction=0.34))
    trainer.evaluate()
    (held,) = trainer.data.evals.values()
    assert asked == [int(sample.source.rpartition(":")[2]) for sample in held]


def test_predict_keeps_order_and_fields_on_an_adapter(tmp_path):
    Trainer(recipe(tmp_path, model__lora__rank=2, train__max_steps=2)).train()
    records = [{"id": [n], "question": record["question"]} for n, record in enumerate(RECORDS[:3])]
    records[1:1] = [{"question": ""}, RECORDS[7]]
    flags = ["--data.path", write(tmp_path / "new.jsonl", records), "--data.bad_records", "skip"]
    command("predict", "--model.name", tmp_path / "run/final", "--to", tmp_path / "out/answers.jsonl", *flags)
    answers = [answer_by_hand(tmp_path / "run/final", asking(r)) if r["question"] else None for r in records]
    expected = [record | {"prediction": answer} for record, answer in zip(records, answers, strict=True)]
    assert lines_of(tmp_path / "out/answers.jsonl") == expected


@pytest.mark.parametrize("lora", [False, True])
def test_a_classifier_is_known_by_its_folder(tmp_path, capsys, lora):
    tiny.model("bert", transformers.AutoModel).save_pretrained(tmp_path / "bert")
    tiny.tokenizer().save_pretrained(tmp_path / "bert")
    data = write(tmp_path / "texts.jsonl", [{"text": word, "label": "xyz"[n % 3]} for n, word in enumerate(WORDS)])
    flags = {"data__path": data, "data__eval_path": data, "model__lora": lora, "train__max_steps": 3}
    last = Trainer(recipe(tmp_path, task="classify", model__name=str(tmp_path / "bert"), **flags)).train()
    final = tmp_path / ("run/final/adapter" if lora else "run/final")

    command("evaluate", "--json", "--model.name", final, "--data.eval_path", data)
    found = scores(json.loads(capsys.readouterr().out))
    assert found == pytest.approx({name: value for name, value in last.items() if name.startswith("eval_")}, abs=1e-5)

    texts = write(tmp_path / "new.jsonl", [{"text": word} for word in WORDS])
    command("predict", "--model.name", final, "--data.path", texts, "--to", tmp_path / "labels.jsonl")
    command("export", "--output_dir", tmp_path / "run", "--to", tmp_path / "merged", *["--merge"] * lora)
    classify = transformers.pipeline("text-classification", str(tmp_path / "merged"), top_k=None)
    for line, ranked in zip(lines_of(tmp_path / "labels.jsonl"), classify(WORDS), strict=True):
        assert line["prediction"] == ranked[0]["label"]
        assert line["probabilities"] == pytest.approx({entry["label"]: entry["score"] for entry in ranked}, abs=1e-4)


def test_preferences_are_evaluated_against_the_runs_start(tmp_path, capsys):
    data = write(tmp_path / "pairs.jsonl", [{"question": word, "chosen": "one", "rejected": "two"} for word in WORDS])
    last = Trainer(recipe(tmp_path, task="dpo", data__path=data, data__eval_path=data, train__max_steps=2)).train()
    command("evaluate", "--json", "--task", "dpo", "--model.name", tmp_path / "run/final", "--data.eval_path", data)
    assert json.loads(capsys.readouterr().out)["eval_margin"] == pytest.approx(last["eval_margin"], abs=1e-4)
    assert last["eval_margin"] > 0.01


def test_the_runs_start_is_found_from_another_folder(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write(tmp_path / "pairs.jsonl", [{"question": word, "chosen": "one", "rejected": "two"} for word in WORDS])
    settings = recipe(tmp_path, task="dpo", data__path=data, data__eval_path=data, train__max_steps=2)
    start = replace(settings.model, name=os.path.relpath(settings.model.name))
    last = Trainer(replace(settings, model=start, output_dir="runs/dpo")).train()
    monkeypatch.chdir("runs")
    command("evaluate", "--json", "--task", "dpo", "--model.name", "dpo/final", "--data.eval_path", data)
    assert json.loads(capsys.readouterr().out)["eval_margin"] == pytest.approx(last["eval_margin"], abs=1e-4)


def test_chat_remembers_until_it_is_told_not_to(run, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("What is one\n\nWhat is two plus\n/new\nWhat is two plus\n"))
    command("chat", "--model.name", run / "run/final")
    turns = asking(RECORDS[0], "Sum")
    first = answer_by_hand(run / "run/final", turns)
    second = answer_by_hand(run / "run/final", [*turns, {"role": "assistant", "content": first}, *asking(RECORDS[1])])
    third = answer_by_hand(run / "run/final", asking(RECORDS[1], "Sum"))
    assert capsys.readouterr().out == f"{first}\n{second}\n{third}\n"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train__score": "number"}, r"held\.jsonl:1: train\.score number needs a number"),
        ({"train__score": "tool_call"}, "no answer calls a tool"),
        ({"train__score": "exact", "data__eval_path": None}, "train.score needs evaluation data"),
        ({"train__best_by": "eval_acuracy"}, "Choose from eval_loss, eval_token_accuracy"),
        ({"train__best_by": "score"}, "Set train.score"),
    ],
)
def test_bad_settings_are_refused_before_the_weights_load(tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr(wiring, "load_model", None)
    with pytest.raises(UserError, match=message):
        Trainer(recipe(tmp_path, **settings)).train()
    assert not (tmp_path / "run").exists()


def test_predict_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "kept").write_text("mine")
    with pytest.raises(SystemExit):
        command("predict", "--model.name", "unread", "--data.path", "unread", "--to", tmp_path / "kept")
    assert "already there" in capsys.readouterr().err
    assert (tmp_path / "kept").read_text() == "mine"


def test_intervals_cover_the_truth():
    assert intervals.of_mean(np.arange(20) < 16, np.ones(20)) == pytest.approx((0.584, 0.919), abs=1e-3)  # Wilson's
    covered = []
    for values in np.random.default_rng(0).normal(3, 2, (300, 50)):
        found = intervals.jackknife(lambda rows, values=values: {"loss": values[rows].mean()}, len(values))["loss"]
        covered.append([low < 3 < high for low, high in (found, intervals.of_mean(values, np.ones(50)))])
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.03)
