"""What an evaluation scores, what its hooks may do, and how its results are shown."""

import json
import sys

import exact
import numpy as np
import pytest
import tiny
from matplotlib.figure import Figure
from test_completion import build_answer, build_tokenizer

from trainer import ModelConfig, Recipe, Trainer, UserError, main
from trainer.generate.local import LocalSampler
from trainer.generate.question import question_of
from trainer.report import intervals, page

RECORDS = [{"question": f"What is {word}", "answer": word, "tags": ["short"]} for word in ("one", "two", "three")]
FINAL_ONE = "<|channel|>final<|message|>one"
STORED_DIGEST = "29ab6047b8cc7b0ca7fc00d62d12ed0f3735b284f9bab5b17281725875993970"  # computed by commit 054604b


def build_trainer(directory, trainer_class, records=RECORDS, **settings):
    eval_path = directory / "eval.jsonl"
    eval_path.write_text("".join(json.dumps(record) + "\n" for record in records))
    recipe = exact.recipe(directory, RECORDS, data__eval_path=str(eval_path), generate__max_tokens=2, **settings)
    return trainer_class(recipe, tiny.model(), tiny.tokenizer())


def test_sys_exit_in_score_hook_names_record(tmp_path):
    class Exiting(Trainer):
        def score(self, answer, record):
            return 1 if record["answer"] == "one" else sys.exit(0)

    with pytest.raises(UserError, match=r"eval\.jsonl:2: score\(\) called sys\.exit\(0\)"):
        build_trainer(tmp_path, Exiting).evaluate()


def test_sys_exit_in_reward_names_record(tmp_path):
    class Exiting(Trainer):
        def score(self, answer, record):
            return 1 if record["answer"] != "two" else sys.exit()

    recipe = exact.recipe(tmp_path, RECORDS, task="grpo", grpo__answers=2, generate__max_tokens=1)
    with pytest.raises(UserError, match=r"\.jsonl:2: score\(\) called sys\.exit"):
        Exiting(recipe, tiny.model(), tiny.tokenizer()).train()


def test_hooks_get_copies_of_record(tmp_path):
    class Mutating(Trainer):
        def render(self, record):
            record["tags"].append("rendered")
            return super().render(record)

        def score(self, answer, record):
            record["tags"].append("scored")
            return len(record["tags"])

    trainer = build_trainer(tmp_path, Mutating)
    assert [trainer.evaluate()["eval_score"] for _ in range(2)] == [2, 2]


def test_render_does_not_edit_an_in_memory_dataset(tmp_path):
    class Mutating(Trainer):
        def render(self, record):
            record["tags"].append("rendered")
            return super().render({"question": " ".join(record["tags"]), "answer": "one"})

    records = [{"tags": ["short"]}]
    recipe = Recipe(str(tmp_path / "run"))
    data = Mutating(recipe, tiny.model(), tiny.tokenizer(), train_dataset=records, eval_dataset=records).data
    assert records == [{"tags": ["short"]}]
    assert list(data.duplicates().values()) == [1]


LONG_PROMPT = {"question": "one " * 600, "answer": "two"}
LONG_HISTORY = {
    "messages": [
        {"role": role, "content": content}
        for role, content in (("user", "one"), ("assistant", "two"), ("user", "one " * 600), ("assistant", "two"))
    ]
}


@pytest.mark.parametrize(
    ("overlong_record", "settings"),
    [
        (LONG_PROMPT, {}),
        ({"question": "one", "answer": "two " * 50}, {"batch__max_length": 40, "batch__overlong": "drop"}),
        (LONG_HISTORY, {}),
    ],
)
def test_overlong_record_is_not_scored(tmp_path, overlong_record, settings):
    class Tagged(Trainer):
        def score(self, answer, record):
            return "tags" in record

    assert build_trainer(tmp_path, Tagged, [*RECORDS, overlong_record], **settings).evaluate()["eval_score"] == 1


def test_loss_interval_is_not_negative(tmp_path):
    class Skewed(Trainer):
        def token_loss(self, logits, targets):
            return 0 * logits.sum(-1) + (targets == self.tokenizer.encode("Hello")[0])

    evaluation = build_trainer(tmp_path, Skewed, [*RECORDS, {"question": "one", "answer": "Hello"}]).evaluation()
    lower, upper = evaluation.intervals["eval_loss"]
    assert lower == 0 < evaluation.metrics["eval_loss"] < upper


def test_intervals_stay_in_range():
    weights = np.ones(3)
    assert intervals.of_mean(np.array([0.0, 0.5, 1.0]), weights) == (0, 1)
    assert intervals.of_mean(np.array([-1.0, -0.5, 0.0]), weights)[1] == 0
    radius = 4.30 * 2 / np.sqrt(3)  # Student's t at 2 degrees of freedom, times the standard error
    assert intervals.of_mean(np.array([-1.0, 1.0, 3.0]), weights) == pytest.approx((1 - radius, 1 + radius))

    values = np.array([0.1, 0.2, 0.9])
    names = ("rmse", "r2", "pearson", "macro_f1", "margin")
    actual = intervals.jackknife(lambda rows: dict.fromkeys(names, values[rows].mean()), 3)
    radius = 4.30 * values.std(ddof=1) / np.sqrt(3)
    lower, upper = 0.4 - radius, 0.4 + radius
    expected = [(0, upper), (lower, 1), (lower, 1), (0, 1), (lower, upper)]
    assert np.array([actual[name] for name in names]) == pytest.approx(np.array(expected))


def test_report_plots_negative_rewards():
    figure = Figure()
    page._plots([{"step": 1, "reward": -0.8}, {"step": 2, "reward": -0.3}], figure)
    bottom, top = figure.axes[0].get_ylim()
    assert bottom < -0.8 and top > -0.3


def test_evaluate_and_predict_use_final_channel(tmp_path, monkeypatch):
    tokenizer = build_tokenizer("gptoss")
    model_directory = tmp_path / "model"
    tiny.model(vocab_size=len(tokenizer), max_position_embeddings=1024).save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)
    answer = build_answer(tokenizer, "<|channel|>analysis<|message|>two?<|end|><|start|>assistant" + FINAL_ONE)
    monkeypatch.setattr(LocalSampler, "__call__", lambda _, requests, *__: [answer] * len(requests))
    data_path = exact.recipe(tmp_path, RECORDS).data.path
    recipe = Recipe(str(tmp_path / "run"), model=ModelConfig(str(model_directory)))

    evaluated = Trainer(exact.changed(recipe, data__eval_path=data_path, train__score="exact")).evaluate()
    assert evaluated["eval_score"] == pytest.approx(1 / 3)
    output_path = tmp_path / "predictions.jsonl"
    main(recipe, arguments=["predict", "--data.path", data_path, "--to", str(output_path)])
    assert [json.loads(line)["prediction"] for line in output_path.read_text().splitlines()] == ["one"] * 3


def test_special_tokens_in_reference_keep_stored_data_digest(tmp_path):
    record = {"input_ids": [5, 7, 1, 9, 2], "labels": [-100, 7, 1, 9, 2]}
    recipe = exact.recipe(tmp_path, [record], task="grpo", train__score="exact")
    data = Trainer(recipe, tiny.model(), tiny.tokenizer()).data
    assert "<|im_start|>" in question_of(data.train[0]).reference
    assert list(data.digests.values()) == [STORED_DIGEST]
