"""A run's folder, a checkpoint and a model, each given where another is wanted. The cure in the error must work."""

import shlex
import shutil
from pathlib import Path

import pytest
from runs import LORA, assert_same, changed, crash, elsewhere, export, export_refusal, make_recipe, train
from transformers import AutoModelForCausalLM

from trainer import main


def refusal(capfd, *arguments):
    capfd.readouterr()
    with pytest.raises(SystemExit, match="2"):
        main(arguments=[str(argument) for argument in arguments])
    return capfd.readouterr().err.splitlines()[-1]


def follow(message):
    main(arguments=shlex.split(message.partition("packtune ")[2]))


def test_a_run_or_a_checkpoint_as_the_model(tmp_path, capfd):
    recipe = make_recipe(tmp_path, output_dir=str(tmp_path / "my run"))
    run = Path(recipe.output_dir)
    crash(recipe, 5)
    follow(refusal(capfd, "chat", "--model.name", run))
    shutil.rmtree(run / "export")

    trained = train(recipe)
    for command in ("train", "inspect", "evaluate", "predict", "chat"):
        assert refusal(capfd, command, "--model.name", run).endswith(f"Give {run / 'final'}.")
    assert f"distill.teacher {run} is a run's folder" in refusal(capfd, "--task", "distill", "--distill.teacher", run)
    assert f"such as {run / 'final'}" in refusal(capfd, "evaluate", "--output_dir", run)
    follow(refusal(capfd, "chat", "--model.name", run / "checkpoints" / "step-00000006"))
    assert_same(AutoModelForCausalLM.from_pretrained(run / "export"), trained.model)


@pytest.mark.parametrize("flag", ["--model.name", "--output_dir"])
def test_a_model_as_the_run_to_export(tmp_path, monkeypatch, capfd, flag):
    monkeypatch.chdir(tmp_path)
    trained = train(make_recipe(tmp_path, model__lora=LORA))
    follow(refusal(capfd, "export", "--merge", flag, "run/final"))
    assert_same(AutoModelForCausalLM.from_pretrained("run/export"), trained.model)


def test_naming_one_adapter_never_exports_another(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    recipe = make_recipe(tmp_path, model__lora=LORA)
    trained = train(recipe)
    train(changed(recipe, output_dir="runs/default", seed=1))
    follow(refusal(capfd, "export", "--merge", "--model.name", "run/final"))
    assert not Path("runs/default/export").exists()
    assert_same(AutoModelForCausalLM.from_pretrained("run/export"), trained.model)


def test_a_stage_exports_with_its_own_adapter_or_its_first_as_the_model(tmp_path):
    first = make_recipe(tmp_path, model__lora=LORA)
    train(first)
    second = changed(elsewhere(first), model__name=f"{first.output_dir}/final")
    train(second)
    moved = Path(first.output_dir).rename(tmp_path / "moved")
    export(second, "--model.name", moved / "final", "--to", tmp_path / "a")
    export(second, "--model.name", f"{second.output_dir}/final", "--to", tmp_path / "b")


def test_a_file_as_the_place_to_export_to(tmp_path, capfd):
    recipe = make_recipe(tmp_path, train__max_steps=1)
    train(recipe)
    assert "writes a Hugging Face folder" in export_refusal(capfd, recipe, "--to", tmp_path / "model.gguf")
    assert not (tmp_path / "model.gguf").exists()
    export(recipe, "--to", tmp_path / "model-v1.5")
