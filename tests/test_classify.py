import csv
import json
from dataclasses import asdict

import datasets
import exact
import numpy as np
import pytest
import tiny
import torch
from ranks import on_ranks
from transformers import AutoModelForSequenceClassification, BertTokenizer, pipeline

from trainer import DataConfig, ModelConfig, Recipe, Trainer
from trainer.commands.evaluate import evaluate
from trainer.commands.predict import predict
from trainer.commands.verify import verify
from trainer.errors import UserError
from trainer.report.review import review_html

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "blue", "sky", "sea", "the", "is"]
CLASSES = ["blue", "green", "red"]
ROWS = [
    {"text": "the sky is " * (1 + n % 5) + CLASSES[n % 3], "text_pair": "sea " * (1 + n % 4), "label": CLASSES[n % 3]}
    for n in range(9)
]
BERT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODERN = {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 2, "sep_token_id": 3}
FAMILIES = {
    "bert": ("bert", BERT),
    "tinybert": ("bert", BERT | {"hidden_size": 312, "num_attention_heads": 12, "initializer_range": 0.02}),
    "three heads": ("bert", BERT | {"hidden_size": 24, "num_attention_heads": 3}),
    "distilbert": (
        "distilbert",
        {"hidden_dim": 48, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    ),
    "roberta": ("roberta", BERT),
    "modernbert": ("modernbert", MODERN),
    "modernbert, mean": ("modernbert", MODERN | {"classifier_pooling": "mean", "num_attention_heads": 1}),
    "llama": ("llama", {}),
    "deberta": ("deberta-v2", BERT | {"pooler_hidden_size": 32}),
}
TASKS = {"one": "classify", "several": "classify", "value": "regress"}
PLAIN = ("llama", "deberta")


def tokenizer(kind="bert"):
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (kind == "bert")
    return BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}, model_input_names=names)


def build(family, outputs=3):
    kind, changes = FAMILIES[family]
    return tiny.model(kind, AutoModelForSequenceClassification, num_labels=outputs, pad_token_id=1, **changes)


def logits(model, row):
    return model(**tokenizer(model.config.model_type)(row["text"], row["text_pair"], return_tensors="pt")).logits[0]


def rows_of(kind):
    """Texts that name their own labels, with uneven weights."""
    labels = {
        "one": [row["label"] for row in ROWS],
        "several": [[["blue"], ["green", "blue"], []][n % 3] + ["red"] * (n % 5 == 0) for n in range(9)],
        "value": [2000.0 + 100 * (n % 3) for n in range(9)],
    }[kind]
    return [row | {"label": labels[n], "weight": 1 + n % 2} for n, row in enumerate(ROWS)]


def stock_loss(model, kind, row):
    """Transformers' own loss for one record."""
    inputs = tokenizer(model.config.model_type)(row["text"], row["text_pair"], return_tensors="pt")
    if kind == "one":
        return model(**inputs, labels=torch.tensor([CLASSES.index(row["label"])])).loss
    if kind == "several":
        return model(**inputs, labels=torch.tensor([[float(name in row["label"]) for name in CLASSES]])).loss
    return model(**inputs, labels=torch.tensor([row["label"]])).loss / 100**2


def trainer_of(folder, rows, task="classify", family="bert", **settings):
    model = build(family, 1 if task == "regress" else 3)
    return Trainer(exact.recipe(folder, rows, task=task, **settings), model, tokenizer(FAMILIES[family][0]))


def assert_step(trainer, model, loss):
    loss.backward()
    found = (trainer.train_step(), exact.gradients(trainer.model))
    exact.assert_matches(found, (loss.item(), exact.gradients(model)), 2e-5)


def check(folder, families, kind="one", **layout):
    rows = rows_of(kind)
    for family in families:
        model = build(family, 1 if kind == "value" else 3)
        trainer = trainer_of(folder, rows, TASKS[kind], family, **layout)
        trainer.set_up()
        assert trainer.engine.network.packed == (family not in PLAIN), family
        copies = [row for row in rows for _ in range(row["weight"])]
        assert_step(trainer, model, torch.stack([stock_loss(model, kind, row) for row in copies]).mean())
        with torch.no_grad():
            alone = torch.stack([logits(model, row) for row in rows])
        torch.testing.assert_close(trainer.engine.score(list(trainer.data.train)).predictions.float(), alone)
    return True


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mode", ["pack", "pad_to_max"])
def test_gradients_match_single_samples(tmp_path, family, mode):
    assert check(tmp_path, [family], batch__mode=mode, batch__tokens_per_device=70)


@pytest.mark.parametrize("kind", ["several", "value"])
@pytest.mark.parametrize("mode", ["pack", "pad_to_longest"])
def test_gradients_of_lists_and_numbers_match_single_samples(tmp_path, kind, mode):
    assert check(tmp_path, ["bert", "modernbert, mean", "llama"], kind, batch__mode=mode, batch__tokens_per_device=70)


def sharded(folder):
    check(folder, [family for family in FAMILIES if family not in PLAIN], parallel__sequence=2)
    for kind in ("several", "value"):
        check(folder, ["bert"], kind, parallel__sequence=2)
    return all(check(folder, ["bert"], kind, parallel__sharding="fsdp") for kind in TASKS)


def test_on_two_ranks(tmp_path):
    assert all(on_ranks(2, sharded, tmp_path))


@pytest.mark.parametrize("kind", ["one", "several"])
def test_balancing_is_torchs_class_weight(tmp_path, kind):
    rows = [row | {"weight": 1} for row in rows_of(kind)[:7]]
    trainer = trainer_of(tmp_path, rows, classify__balance=True)
    trainer.set_up()
    model = build("bert")
    outputs = torch.stack([logits(model, row) for row in rows])
    true = torch.tensor([[float(name in row["label"]) for name in CLASSES] for row in rows])
    counts = true.sum(0)
    if kind == "one":
        loss = torch.nn.CrossEntropyLoss(weight=1 / counts)(outputs, true.argmax(1))
    else:
        loss = torch.nn.BCEWithLogitsLoss(pos_weight=((7 - counts) / counts).clamp(min=1))(outputs, true)
    assert_step(trainer, model, loss)


def test_scores_and_the_class_that_is_never_predicted(tmp_path):
    trainer = trainer_of(tmp_path, [row | {"label": row["label"].replace("red", "<b>$red$")} for row in ROWS])
    samples = [trainer.data.train[n] for n in range(6)]  # classes 1 2 0 1 2 0
    predictions = np.eye(3)[[1, 2, 2, 1, 1, 2]]
    wanted = {"accuracy": 3 / 6, "macro_f1": (0 + 4 / 5 + 2 / 5) / 3}
    assert trainer.task.metrics(predictions, samples) == pytest.approx(wanted)
    review = trainer.task.review(predictions, samples)
    assert review.confusion.counts == [[0, 0, 2], [0, 2, 0], [0, 1, 1]]
    assert review.tables[-1].rows == [
        ["<b>$red$", 2, 0, 0, 0, 0],
        ["green", 2, 3, 1 / 3, 1 / 2, 2 / 5],
        ["blue", 2, 3, 2 / 3, 1, 4 / 5],
    ]
    assert len(review.remarks) == 1 and "<b>$red$ (2)" in review.remarks[0]
    page = review_html(json.loads(json.dumps(asdict(review))))
    assert "<b>" not in page and page.count("&lt;b&gt;$red$") >= 4


def test_scores_of_several_labels_count_weights_as_copies(tmp_path):
    rows = [
        {"text": "sky", "labels": ["blue", "green"], "weight": 3},
        {"text": "sea", "labels": ["red"]},
        {"text": "the", "labels": []},
    ]
    trainer = trainer_of(tmp_path, rows)
    samples = list(trainer.data.train)
    predictions = np.array([[1.0, 1, -1], [1, -1, -1], [-1, -1, -1]])
    wanted = {"accuracy": 4 / 5, "macro_f1": (6 / 7 + 1 + 0) / 3, "micro_f1": 12 / 14}
    assert trainer.task.metrics(predictions, samples) == pytest.approx(wanted)
    assert trainer.task.review(predictions, samples).confusion.counts == [[3, 0, 0], [0, 3, 0], [1, 0, 0]]


def test_scores_of_numbers_count_weights_as_copies(tmp_path):
    trainer = trainer_of(tmp_path, rows_of("value"), "regress")
    true = np.array([row["label"] for row in rows_of("value")])
    predicted = true + np.random.default_rng(0).normal(0, 50, 9)
    found = trainer.task.metrics(predicted[:, None], list(trainer.data.train))
    copies = [row["weight"] for row in rows_of("value")]
    true = true.repeat(copies)
    errors = predicted.repeat(copies) - true
    wanted = {
        "mae": abs(errors).mean(),
        "rmse": (errors**2).mean() ** 0.5,
        "r2": 1 - (errors**2).mean() / true.var(),
        "pearson": np.corrcoef(true, true + errors)[0, 1],
    }
    assert found == pytest.approx(wanted)


def labels_read(folder, cells, task="classify"):
    """What a table with these cells trains."""
    with open(folder / "table.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "labels"), *(("the sky", cell) for cell in cells)])
    trainer = trainer_of(folder, [], task, data__path=folder / "table.csv")
    data = trainer.data
    return [trainer.task.show(sample, data.classes).label for sample in data.train], trainer.task.problem_type


@pytest.mark.parametrize(
    ("cells", "wanted"),
    [
        (['["b", "a"]', '["a"]', "[]"], ["a, b", "a", "(none)"]),
        (["['b', \"it's, so\"]", "['B']"], ["b, it's, so", "b"]),
        (["['b' 'a']", "[np.str_('a')]", "('c',)"], ["a, b", "a", "c"]),
        (["[ 2 10]", "[2]", "[10., 3.0]"], ["2, 10", "2", "3, 10"]),
        (["{a}", "{b,a}", "{}"], ["a", "a, b", "(none)"]),
        (["c", "[a, b]", "[a]"], ["c", "a, b", "a"]),
        (["b", "a", "b; a", "c;a"], ["b", "a", "a, b", "a, c"]),
        (["1|2", "1", "2"], ["1, 2", "1", "2"]),
        (["[0, 1, 1, 0]", "[1.0, 0.0, 0.0, 0.0]"], ["1, 2", "0"]),
        (["[0, 1]", "[1, 2]", "[0]"], ["0, 1", "1, 2", "0"]),
    ],
)
def test_lists_as_tables_spell_them(tmp_path, cells, wanted):
    assert labels_read(tmp_path, cells) == (wanted, "multi_label_classification")
    assert labels_read(tmp_path, cells[::-1]) == (wanted[::-1], "multi_label_classification")


def test_names_that_only_look_like_lists(tmp_path):
    cells = ["[UNK]", "Food, drink", "Food", "(other, misc)", "[0, 10)"]
    assert labels_read(tmp_path, cells) == (cells, "single_label_classification")


@pytest.mark.parametrize(
    ("task", "cells", "message"),
    [
        ("classify", ["3.8", "2.4"], "table.csv:2.*--task regress"),
        ("classify", ["3,2", "3", "2"], "several labels or one number"),
        ("classify", ['{"a": 1, "b": 0}', "a"], "list of names"),
        ("regress", ["1", "good"], "table.csv:3.*--task classify"),
        ("regress", ["1", "nan"], "one number"),
        ("regress", ["1", "3,8"], "comma"),
        ("regress", ["1", "1e30"], "limit"),
        ("regress", ["2", "2.0"], "nothing to learn"),
    ],
)
def test_labels_that_do_not_fit_the_task(tmp_path, task, cells, message):
    with pytest.raises(UserError, match=message):
        labels_read(tmp_path, cells, task)


def test_a_data_set_names_the_classes_in_its_lists(tmp_path):
    names = datasets.List(datasets.ClassLabel(names=["red", "green", "blue"]))
    features = datasets.Features({"text": datasets.Value("string"), "labels": names})
    datasets.Dataset.from_dict({"text": ["sky", "sea"], "labels": [[2, 0], [1]]}, features).to_parquet(
        tmp_path / "data.parquet"
    )
    data = trainer_of(tmp_path, [], data__path=tmp_path / "data.parquet").data
    assert data.classes == ["red", "green", "blue"]
    assert [sample.extras["classes"] for sample in data.train] == [(0, 2), (1,)]


def from_folder(folder, kind, rows=None, dtype=torch.float32, **settings):
    build("bert").bert.to(dtype).save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")
    rows = rows or [{"text": row["text"], "label": row["label"]} for row in rows_of(kind)]
    recipe = exact.recipe(folder, rows, task=TASKS[kind], model__name=folder / "model", optim__lr=1e-2)
    return exact.changed(recipe, data__eval_path=recipe.data.path, **settings)


@pytest.mark.parametrize("lora", [{}, {"model__lora__rank": 4}], ids=["full", "lora"])
@pytest.mark.parametrize("kind", TASKS)
def test_an_encoder_learns_and_the_pipeline_agrees(tmp_path, kind, lora):
    recipe = from_folder(tmp_path, kind, train__epochs=60, **lora)
    assert verify(Trainer(exact.changed(recipe, output_dir=tmp_path / "unused")))
    trainer = Trainer(recipe)
    metrics = trainer.train()
    rows = rows_of(kind)
    scores = pipeline("text-classification", str(tmp_path / "run" / "final"), top_k=None)([row["text"] for row in rows])
    if kind == "value":
        error = np.mean([abs(score[0]["score"] - row["label"]) for score, row in zip(scores, rows, strict=True)])
        assert error == pytest.approx(metrics["eval_mae"], abs=1e-2) and error < 10
        return
    assert metrics["eval_accuracy"] == metrics["eval_macro_f1"] == 1
    for score, row in zip(scores, rows, strict=True):
        chosen = {entry["label"] for entry in score if entry["score"] > 0.5}
        assert chosen == set(row["label"] if kind == "several" else [row["label"]])


@pytest.mark.parametrize("kind", TASKS)
def test_answers_are_the_pipelines(tmp_path, kind):
    trainer = trainer_of(tmp_path, [{"text": row["text"], "label": row["label"]} for row in rows_of(kind)], TASKS[kind])
    trainer.set_up()
    answers = trainer.task.answers(trainer.engine, list(trainer.data.train))
    model = build("bert", len(trainer.data.classes))
    model.config.update({"id2label": trainer.model.config.id2label, "problem_type": trainer.task.problem_type})
    scores = pipeline("text-classification", model, tokenizer=tokenizer(), top_k=None)([row["text"] for row in ROWS])
    for answer, score in zip(answers, scores, strict=True):
        if kind == "value":
            assert answer == {"prediction": pytest.approx(score[0]["score"], abs=1e-5)}
            continue
        assert answer["probabilities"] == pytest.approx({entry["label"]: entry["score"] for entry in score}, abs=1e-5)
        likely = [entry["label"] for entry in score if entry["score"] > 0.5]
        assert answer["prediction"] == (likely if kind == "several" else score[0]["label"])


@pytest.mark.parametrize("kind", TASKS)
def test_the_commands_need_only_the_export(tmp_path, kind, capsys):
    recipe = from_folder(tmp_path, kind, train__epochs=6)
    trained = Trainer(recipe).train()
    model = ModelConfig(name=str((tmp_path / "run" / "final").rename(tmp_path / "moved")))
    capsys.readouterr()
    evaluate(Recipe(model=model, data=DataConfig(eval_path=recipe.data.path)), None, as_json=True)
    scores = json.loads(capsys.readouterr().out)
    wanted = {name: value for name, value in trained.items() if name.startswith("eval_")}
    assert {name: scores[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)

    (tmp_path / "new.csv").write_text("text\nthe sky is red\n")
    predict(Recipe(model=model, data=DataConfig(str(tmp_path / "new.csv"))), None, tmp_path / "predicted.jsonl")
    line = json.loads((tmp_path / "predicted.jsonl").read_text())
    likeliest = pipeline("text-classification", model.name)("the sky is red")[0]
    found = line["prediction"] if kind == "value" else line["probabilities"][likeliest["label"]]
    assert found == pytest.approx(likeliest["score"], rel=1e-4)


def test_the_labels_unit_does_not_change_what_is_learnt(tmp_path):
    errors = []
    for scale, shift in [(1, 0), (1e5, 3e5), (1e-4, 0), (1, 2000)]:
        folder = tmp_path / f"{scale}+{shift}"
        rows = [{"text": row["text"], "label": n % 3 * scale + shift} for n, row in enumerate(ROWS)]
        metrics = Trainer(from_folder(folder, "value", rows, torch.bfloat16, train__epochs=5, optim__lr=2e-3)).train()
        errors.append(metrics["eval_rmse"] / scale)
        config = json.loads((folder / "run" / "final" / "config.json").read_text())
        assert config["dtype"] == "float32" or (scale, shift) == (1, 0)
    assert errors == pytest.approx([errors[0]] * 4, rel=1e-2)


@pytest.mark.parametrize("kind", ["several", "value"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, kind):
    class Broken(Trainer):
        def on_step_end(self, metrics):
            if self.step == 3:
                raise KeyboardInterrupt

    recipe = from_folder(tmp_path, kind, train__epochs=4, checkpoint__every=2)
    unbroken = Trainer(exact.changed(recipe, output_dir=tmp_path / "unbroken")).train()
    with pytest.raises(KeyboardInterrupt):
        Broken(recipe).train()
    assert Trainer(recipe).train()["eval_loss"] == unbroken["eval_loss"]
