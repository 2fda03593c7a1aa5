"""A saved adapter as `model.name` or `distill.teacher`, away from its run."""

import ntpath
import shutil
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import huggingface_hub
import peft
import pytest
import tiny
import torch
import transformers
from runs import LORA, assert_same, changed, curve, make_recipe, train
from test_export_defaults import get_scores, run_command, run_evaluate

from trainer import ModelConfig, Trainer, UserError
from trainer.checkpoint import export as export_module
from trainer.checkpoint.blueprint import Blueprint
from trainer.checkpoint.card import model_card
from trainer.checkpoint.format import newest_whole
from trainer.files import aside
from trainer.model.adapter import SavedAdapter
from trainer.model.heads import Head
from trainer.model.load import load_model
from trainer.model.peft_methods import require_trainable_adapters


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory):
    """Returns the trainer, its last scores, and a copy of its export outside the run directory."""
    directory = tmp_path_factory.mktemp("lora")
    recipe = make_recipe(directory, model__lora=LORA, model__add_tokens=("is one",), train__max_steps=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACKTUNE_CACHE", str(directory / "cache"))
        patch.setenv("ACCELERATE_USE_CPU", "true")
        trainer = Trainer(changed(recipe, data__eval_path=recipe.data.path, data__system="It is"))
        scores = get_scores(trainer.train())
    return trainer, scores, shutil.copytree(directory / "run/final", tmp_path_factory.mktemp("copy") / "adapter")


def test_hub_adapter_evaluates_like_its_run(lora_run, tmp_path, monkeypatch, capsys):
    trainer, scores, adapter = lora_run
    repository = tmp_path / "models--org--adapter"
    shutil.copytree(adapter, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    actual = run_evaluate(capsys, "--model.name", "org/adapter", "--data.eval_path", trainer.recipe.data.path)
    assert actual == pytest.approx(scores, abs=1e-5)


def test_adapter_merges_without_its_run_and_teaches_like_the_merge(lora_run, tmp_path, monkeypatch):
    trainer, _, adapter = lora_run
    monkeypatch.chdir(tmp_path)
    stale_partial = aside(tmp_path / "merged")
    stale_partial.mkdir()
    run_command("export", "--model.name", adapter, "--merge", "--to", "merged")
    assert [path.name for path in tmp_path.iterdir()] == ["merged"]
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    assert_same(merged, trainer.model, torch.tensor([[3, 4, tiny.VOCABULARY, 5]]))
    assert merged.config.eos_token_id == 2 and merged.generation_config.eos_token_id == [2, 0]
    assert "It is" in transformers.AutoTokenizer.from_pretrained("merged").chat_template

    student = make_recipe(tmp_path, task="distill", train__max_steps=1)
    losses = []
    for teacher in (adapter, tmp_path / "merged"):
        recipe = changed(student, distill__teacher=str(teacher), output_dir=f"student-{teacher.name}")
        train(recipe)
        losses.append(curve(recipe)[0][1])
        assert str(teacher) not in Path(recipe.output_dir, "final/packtune.json").read_text()
    assert losses[0] == pytest.approx(losses[1], rel=1e-3) and losses[0] > 1e-4


@pytest.mark.parametrize("setting", ["model__name", "distill__teacher"])
def test_adapter_with_changed_base_is_refused(lora_run, tmp_path, setting):
    recipe = make_recipe(tmp_path, task="distill", distill__teacher=str(tmp_path / "model"))
    adapter = shutil.copytree(lora_run[2], tmp_path / "adapter")
    config = peft.PeftConfig.from_pretrained(adapter)
    config.base_model_name_or_path = recipe.model.name  # an identical copy
    config.save_pretrained(adapter)
    recipe = changed(recipe, **{setting: str(adapter)})
    Trainer(recipe)
    tiny.save(tmp_path / "model", initializer_range=0.2)
    with pytest.raises(UserError, match="was trained on other files"):
        Trainer(recipe)


def test_loaded_adapter_has_trained_stop_tokens(lora_run):
    trainer, _, adapter = lora_run
    model = Trainer(replace(trainer.recipe, model=ModelConfig(adapter))).build_model()
    assert model.generation_config.eos_token_id == [2, 0]
    names = {"folder": str(adapter)}
    exec((adapter / "README.md").read_text().partition("```python")[2].partition("```")[0], names)
    assert names["model"].generation_config.eos_token_id == [2, 0]


def test_qlora_adapter_evaluates_on_quantized_base(tmp_path, capsys):
    recipe = make_recipe(tmp_path, model__lora=LORA, model__quantize="4bit", train__max_steps=1)
    expected = get_scores(Trainer(changed(recipe, data__eval_path=recipe.data.path)).train())
    flags = ["--model.name", (tmp_path / "run/final").rename(tmp_path / "moved"), "--data.eval_path", recipe.data.path]
    assert run_evaluate(capsys, *flags) == pytest.approx(expected, abs=1e-5)
    assert run_evaluate(capsys, *flags, "--model.quantize", "4bit") == pytest.approx(expected, abs=1e-5)


def test_fp8_evaluates_adapter_and_lora_recipe(lora_run, tmp_path, capsys):
    trainer, *_, adapter = lora_run
    data = tmp_path / "one.jsonl"
    data.write_text(Path(trainer.recipe.data.path).read_text().splitlines()[0])
    for model_flags in ([adapter], [trainer.recipe.model.name, "--model.lora.rank", 2]):
        flags = ["--data.eval_path", data, "--model.name", *model_flags]
        expected = run_evaluate(capsys, *flags)["eval_loss"]
        actual = run_evaluate(capsys, *flags, "--model.precision", "fp8")["eval_loss"]
        assert actual == pytest.approx(expected, abs=0.1) and actual != expected


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[1]), "activated LoRA"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.PolyConfig(task_type="CAUSAL_LM", target_modules=["v_proj"]), "POLY"),
    ],
)
def test_unsupported_peft_method_is_refused_by_name(tmp_path, config, name):
    recipe = make_recipe(tmp_path)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(recipe.model.name), config)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match=name):
        Trainer(changed(recipe, model__name=str(tmp_path / "adapter")))
    with pytest.raises(UserError, match=name):
        train(recipe, model=model)


def test_ia3_trains_and_oft_is_refused_by_name(tmp_path):
    recipe = make_recipe(tmp_path, train__max_steps=2)
    base = transformers.AutoModelForCausalLM.from_pretrained(recipe.model.name)
    model = peft.get_peft_model(base, peft.IA3Config(task_type="CAUSAL_LM"))
    train(recipe, model=model)
    assert curve(recipe, "grad_norm")[0][1] > 0
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/final"), model)
    oft = peft.get_peft_model(tiny.model(), peft.OFTConfig(target_modules=["v_proj"], oft_block_size=4))
    with pytest.raises(UserError, match="OFT, which packtune cannot train"):
        require_trainable_adapters(oft)


@pytest.mark.parametrize(
    ("options", "key", "expected"),
    [
        ({}, "q_proj.lora_A.weight", None),
        ({"target_parameters": ["experts.down_proj"]}, "experts.lora_A.weight", "expert weights"),
        ({}, "embed_tokens.lora_embedding_A", "embedding weights"),
        ({}, "embed_tokens.token_adapter.trainable_tokens_delta", "embedding weights"),
    ],
)
def test_weights_that_serving_tools_refuse_are_named(options, key, expected):
    adapter = SavedAdapter(Path(), peft.LoraConfig(**options))
    assert export_module._describe_unportable_weights(adapter, [key]) == expected


def test_export_of_embedding_adapter_says_to_merge(lora_run, tmp_path, capsys):
    run_command("export", "--output_dir", lora_run[0].recipe.output_dir, "--to", tmp_path)
    assert "embedding weights, which vLLM or llama.cpp may refuse" in capsys.readouterr().err


def test_hub_name_keeps_its_slash_on_windows(lora_run, tmp_path, monkeypatch):
    checkpoint = newest_whole(Path(lora_run[0].recipe.output_dir, "checkpoints"))
    export = export_module.Export(checkpoint, ModelConfig("org/model"), torch.device("cpu"))

    def raise_name(name, *_):
        raise LookupError(name)

    monkeypatch.setattr(export_module, "Originals", raise_name)
    monkeypatch.setattr(export_module, "Path", PureWindowsPath)
    monkeypatch.setattr("os.path.expanduser", ntpath.expanduser)
    with pytest.raises(LookupError, match=r"^org/model$"):
        export._write_files(tmp_path, iter([]), None)


def test_model_card_keeps_score_names_as_text(lora_run):
    checkpoint = newest_whole(Path(lora_run[0].recipe.output_dir, "checkpoints"))
    history = checkpoint.history
    history.latest["eval_a\n\n<script>"] = 1.0
    history.recipe["train"]["best_by"] = "a\n```\n<b>/private/eval.jsonl"
    card = model_card(Blueprint.stored_in(checkpoint), history, Head(), is_adapter=True, has_scores=True, note="")
    assert [line[:15] for line in card.splitlines() if "<script>" in line] == ["    Evaluation:"]
    assert "``````yaml" in card and "private" not in card


def test_gated_weights_name_the_login_command(monkeypatch):
    def raise_gated(*_, **__):
        raise OSError("no access") from huggingface_hub.errors.GatedRepoError.__new__(
            huggingface_hub.errors.GatedRepoError
        )

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", raise_gated)
    with pytest.raises(UserError, match="hf auth login"):
        load_model(ModelConfig("org/gated"), tiny.model().config, Head(), [], torch.float32, torch.device("cpu"))
