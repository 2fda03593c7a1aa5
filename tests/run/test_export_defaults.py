"""An export carries its run's settings, and they are the defaults wherever it is copied."""

import csv
import io
import json
import random
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import LORA, WORDS, changed, make_recipe, train

from trainer import DataConfig, ModelConfig, Recipe, Trainer, UserError, main
from trainer.checkpoint.system_prompt import add_default_system_prompt, remove_default_system_prompt

SYSTEM_PROMPT = "What is {{ 7 * 7 }}"
COLUMNS = {"question": "Frage", "answer": "Antwort"}
TASK_COLUMNS = {
    "sft": COLUMNS,
    "grpo": COLUMNS,
    "dpo": {"question": "Frage", "chosen": "Antwort", "rejected": "Falsch"},
    "classify": {"text": "Frage", "label": "Klasse"},
    "regress": {"text": "Frage", "label": "Zahl"},
}
RECORDS = [
    {
        "Frage": f"What is {word}" + " plus one" * (index % 4),
        "Antwort": " ".join(WORDS[: 1 + index % 5]),
        "Falsch": "nine",
        "Klasse": "xxy"[index % 3],
        "Zahl": str(30 * index),
    }
    for index, word in enumerate(WORDS)
]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_command(*arguments, **options):
    main(arguments=list(map(str, arguments)), **options)


def run_evaluate(capsys, *arguments):
    capsys.readouterr()
    run_command("evaluate", "--json", *arguments)
    return get_scores(json.loads(capsys.readouterr().out))


def get_scores(metrics):
    return {name: value for name, value in metrics.items() if name.startswith("eval_")}


def move_export(recipe, target):
    shutil.move(Path(recipe.output_dir, "final"), target)
    shutil.rmtree(recipe.output_dir)
    return target


def draw_recipe(directory, seed):
    """Consecutive seeds cover every task. All other settings are random."""
    generator = random.Random(seed)
    task = list(TASK_COLUMNS)[seed % len(TASK_COLUMNS)]
    is_classifier = task in ("classify", "regress")
    if is_classifier:
        tiny.model("bert", transformers.AutoModel).save_pretrained(directory / "model")
        tiny.tokenizer().save_pretrained(directory / "model")
    choices = {
        "seed": [0, 7],
        "model__lora": [None, LORA],
        "batch__max_length": [None, 4] if is_classifier else [None, 44],
        "train__loss_average": ["token", "sample"],
        "data__header": [None, tuple(RECORDS[0])],
        "data__encoding": ["utf-8", "utf-16"],
        "dpo__beta": [0.3, 0.7],
        "classify__balance": [True, True, False],
    }
    if not is_classifier:
        choices |= {
            "data__system": [None, "It is", SYSTEM_PROMPT],
            "data__chat_template": [None, "plain"],
            "data__train_on": ["assistant", "all"] if task == "sft" else ["assistant"],
            "train__score": ["exact"] if task == "grpo" else [None, "exact"],
            "generate__max_tokens": [2, 3],
            "grpo__answers": [2],
        }
    settings = {name: generator.choice(options) for name, options in choices.items()}
    if settings.get("data__system") or settings.get("data__chat_template"):
        settings["batch__max_length"] = None  # it would leave no target
    path = directory / "data.csv"
    with open(path, "w", encoding=settings["data__encoding"], newline="") as file:
        csv.writer(file).writerows([RECORDS[0]] * (not settings["data__header"]) + [row.values() for row in RECORDS])
    settings |= generator.choice([{"data__eval_path": str(path)}, {"data__eval_fraction": 0.3}])
    settings |= {"task": task, "data__path": str(path), "data__columns": TASK_COLUMNS[task], "train__max_steps": 2}
    return make_recipe(directory, str(directory / "model") if is_classifier else None, **settings)


@pytest.mark.parametrize("seed", range(10))
def test_moved_export_evaluates_to_last_reported_scores(tmp_path, capsys, seed):
    recipe = draw_recipe(tmp_path, seed)
    expected = get_scores(Trainer(recipe).train())
    export = move_export(recipe, tmp_path / "moved")
    assert str(tmp_path) not in (export / "packtune.json").read_text()
    if not recipe.model.lora:
        shutil.rmtree(recipe.model.name)
    data_flag = "--data.eval_path" if recipe.data.eval_path else "--data.path"
    actual = run_evaluate(capsys, "--model.name", export, data_flag, recipe.data.path)
    assert expected and actual == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.fixture(scope="module")
def dpo_run(tmp_path_factory):
    """Returns the recipe, the last scores and the moved export."""
    directory = tmp_path_factory.mktemp("dpo")
    data = write_jsonl(directory / "data.jsonl", RECORDS[:4])
    settings = {"data__path": data, "data__eval_path": data, "data__columns": TASK_COLUMNS["dpo"], "dpo__beta": 0.5}
    recipe = make_recipe(directory, task="dpo", data__system=SYSTEM_PROMPT, generate__max_tokens=4, **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACKTUNE_CACHE", str(directory / "cache"))
        patch.setenv("ACCELERATE_USE_CPU", "true")
        scores = get_scores(Trainer(changed(recipe, batch__max_length=99)).train())
    return recipe, scores, move_export(recipe, directory / "moved")


def generate_reference(directory, question, system_prompt=SYSTEM_PROMPT):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    messages = [{"role": "system", "content": system_prompt}] * bool(system_prompt)
    tokenizer = tiny.tokenizer()
    messages.append({"role": "user", "content": question})
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=4, do_sample=False, eos_token_id=[0, 2], pad_token_id=0)[0]
    return tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("column", ["Frage", "question"])
def test_predict_uses_run_columns_only_where_data_has_them(dpo_run, tmp_path, column):
    *_, export = dpo_run
    data = write_jsonl(tmp_path / "new.jsonl", [{column: "What is two"}])
    run_command("predict", "--model.name", export, "--data.path", data, "--to", tmp_path / "out.jsonl")
    assert read_jsonl(tmp_path / "out.jsonl")[0]["prediction"] == generate_reference(export, "What is two")


@pytest.mark.parametrize("override", [None, "It is", ""])
def test_chat_uses_run_system_prompt_unless_overridden(dpo_run, monkeypatch, capsys, override):
    *_, export = dpo_run
    monkeypatch.setattr("sys.stdin", io.StringIO("What is two\n"))
    run_command("chat", "--model.name", export, *[f"--data.system={override}"] * (override is not None))
    expected = generate_reference(export, "What is two", SYSTEM_PROMPT if override is None else override)
    assert capsys.readouterr().out.strip() == expected.strip()


def test_explicit_flag_equal_to_built_in_default_overrides_export(dpo_run, capsys):
    recipe, scores, export = dpo_run
    actual = run_evaluate(capsys, "--model.name", export, "--data.eval_path", recipe.data.path, "--dpo.beta", 0.1)
    assert actual["eval_margin"] == pytest.approx(scores["eval_margin"] / 5, rel=1e-3)


def test_python_evaluate_uses_export_defaults(dpo_run):
    recipe, scores, export = dpo_run
    trainer = Trainer(Recipe(model=ModelConfig(export), data=DataConfig(eval_path=recipe.data.path)))
    assert get_scores(trainer.evaluate()) == pytest.approx(scores, rel=1e-3, abs=1e-5)


def test_new_preference_data_requires_reference_model(dpo_run, tmp_path, capsys):
    recipe, scores, export = dpo_run
    flags = ["--model.name", export, "--data.eval_path", write_jsonl(tmp_path / "reversed.jsonl", RECORDS[3::-1])]
    with pytest.raises(SystemExit):
        run_evaluate(capsys, *flags)
    assert "--reference" in capsys.readouterr().err
    assert run_evaluate(capsys, *flags, "--reference", recipe.model.name) == pytest.approx(scores, rel=1e-3, abs=1e-5)


def test_dpo_export_on_supervised_data_reports_next_token_metrics(dpo_run, tmp_path, capsys):
    data = write_jsonl(tmp_path / "chats.jsonl", [{"question": "What is one", "answer": "one"}])
    assert "eval_token_accuracy" in run_evaluate(capsys, "--model.name", dpo_run[2], "--data.eval_path", data)


def test_next_stage_inherits_settings_and_replaces_system_prompt(dpo_run, tmp_path):
    data = write_jsonl(tmp_path / "next.jsonl", [{"Frage": "What is one", "answer": "one"}])
    stage = make_recipe(tmp_path, str(dpo_run[2]), data__path=data, train__max_steps=1)
    resolved = Trainer(stage).recipe
    assert (resolved.task, resolved.data.columns) == ("sft", {"question": "Frage"})
    assert (resolved.data.system, resolved.batch.max_length, resolved.dpo.beta) == (SYSTEM_PROMPT, 99, 0.5)
    assert Trainer(changed(stage, model__use_export_settings=False)).recipe.data.system is None

    train(changed(stage, data__system="Second"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/final")
    assert "system\nSecond" in tokenizer.apply_chat_template([{"role": "user", "content": "Q"}], tokenize=False)
    assert SYSTEM_PROMPT not in tokenizer.chat_template


def test_run_header_and_encoding_do_not_apply_to_file_with_its_own(tmp_path):
    stored = {"data.header": ["answer", "question"], "data.encoding": "cp1252"}
    (tmp_path / "packtune.json").write_text(json.dumps({"format": 1, "settings": stored}))
    (tmp_path / "new.csv").write_text("question,answer\nWer?,Jürgen\n", "utf-8")
    data = Trainer(Recipe(model=ModelConfig(tmp_path), data=DataConfig(tmp_path / "new.csv"))).recipe.data
    assert (data.header, data.encoding) == (None, "utf-8")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "cannot be read"),
        ('{"format": 2}', "Upgrade packtune"),
        ('{"format": 1, "settings": {"data.columns": 3}}', "invalid data.columns"),
    ],
)
def test_invalid_metadata_is_reported(tmp_path, content, message):
    (tmp_path / "packtune.json").write_text(content)
    with pytest.raises(UserError, match=message):
        Trainer(Recipe(model=ModelConfig(tmp_path)))


def test_metadata_cannot_enable_remote_code(tmp_path):
    (tmp_path / "packtune.json").write_text('{"format": 1, "settings": {"model.trust_remote_code": true}}')
    assert not Trainer(Recipe(model=ModelConfig(tmp_path))).recipe.model.trust_remote_code


PARTS_TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content[0].text }}<|im_end|>{% endfor %}"


@pytest.mark.parametrize("template", [tiny.CHATML, "\n  {% if true %}" + tiny.CHATML + "{% endif %}", PARTS_TEMPLATE])
def test_system_prompt_becomes_template_default_as_literal_text(template):
    text = "\"}] %}{{ 7 * 7 }}{% endraw %}{# \\n ' \n\r\t\x01\u2028 é 😀 CONTENT\\"

    def render(tokenizer, *turns):
        in_parts = template == PARTS_TEMPLATE
        messages = [
            {"role": role, "content": [{"type": "text", "text": content}] if in_parts else content}
            for role, content in turns
        ]
        return tokenizer.apply_chat_template(messages, tokenize=False)

    original = tiny.tokenizer(template)
    modified = add_default_system_prompt(original, text)
    assert render(modified, ("user", "Q")) == render(original, ("system", text), ("user", "Q"))
    assert render(modified, ("system", "S"), ("user", "Q")) == render(original, ("system", "S"), ("user", "Q"))
    remove_default_system_prompt(modified)
    assert modified.chat_template == template


class ScaledLoss(Trainer):
    def token_loss(self, logits, targets):
        return 2 * torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def test_subclass_run_is_named_by_config_and_by_evaluate(tmp_path, capsys):
    recipe = make_recipe(tmp_path, train__max_steps=1, data__eval_fraction=0.2)
    train(recipe, ScaledLoss)
    with pytest.raises(SystemExit):
        run_command("--config", shutil.copy(tmp_path / "run/recipe.yaml", tmp_path))
    assert "trainer_class ScaledLoss" in capsys.readouterr().err

    run_command("evaluate", "--config", tmp_path / "recipe.yaml", trainer=ScaledLoss)
    messages = capsys.readouterr().err
    assert f"Model: {recipe.model.name}." in messages and f"--model.name {tmp_path / 'run/final'}" in messages
