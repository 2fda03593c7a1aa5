"""What a command may and may not do to a used output_dir."""

import json
import os
import shutil
from pathlib import Path

import datasets
import pytest
import tiny
from ranks import on_ranks
from runs import (
    assert_same_run,
    changed,
    chats,
    checkpoints,
    crash,
    curve,
    elsewhere,
    export,
    make_recipe,
    pairs,
    snapshot,
    steps_trained,
    train,
    weights,
)

from trainer import LoraConfig, Trainer, UserError, main


def refusal(recipe, **ready):
    before = snapshot(recipe.output_dir)
    with pytest.raises(UserError) as error:
        train(recipe, **ready)
    assert snapshot(recipe.output_dir) == before
    return str(error.value)


@pytest.mark.parametrize("finished", [False, True])
def test_a_change_is_refused_with_the_difference(tmp_path, finished):
    recipe = make_recipe(tmp_path)
    train(recipe) if finished else crash(recipe, 3)
    other = tiny.save(tmp_path / "other", initializer_range=0.2)
    for settings, shown in [
        ({"optim__lr": 0.5}, "optim.lr was 0.01, and is now 0.5"),
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"batch__samples_per_step": 2}, "batch.samples_per_step was 4"),
        ({"model__lora": LoraConfig()}, "model.lora.rank was None, and is now 16"),
        ({"model__name": other}, f"and is now '{other}'"),
        ({"data__train_on": "all"}, "data.train_on was 'assistant'"),
        ({"train__epochs": 1}, "had 6 steps and would have 3"),
    ]:
        assert shown in refusal(changed(recipe, **settings))

    chats(recipe.data.path, 11, first=1)
    assert "other samples: " in refusal(recipe)
    chats(recipe.data.path, 11)
    shutil.copy(Path(other, "model.safetensors"), recipe.model.name)
    assert "the starting model had" in refusal(recipe)


def test_files_may_move(tmp_path):
    recipe = make_recipe(tmp_path)
    crash(recipe, 3)
    moved = {name: shutil.move(tmp_path / name, f"{tmp_path}/new-{name}") for name in ("model", "train.jsonl", "run")}
    recipe = changed(recipe, model__name=moved["model"], data__path=moved["train.jsonl"], output_dir=moved["run"])
    assert steps_trained(recipe) == [3, 4, 5, 6]


def test_a_finished_run_says_so_and_loads_no_weights(tmp_path, capfd):
    recipe = make_recipe(tmp_path)
    last = Trainer(recipe).train()
    shutil.rmtree(Path(recipe.output_dir, "checkpoints"))
    before, again = snapshot(recipe.output_dir), Trainer(recipe)
    assert again.train() == last and again.model is None
    assert "already finished" in capfd.readouterr().err and snapshot(recipe.output_dir) == before
    assert "no whole checkpoint" in refusal(changed(recipe, train__epochs=3))


def test_more_epochs_extend_a_run(tmp_path):
    recipe = make_recipe(tmp_path, optim__schedule="constant", optim__warmup=0, checkpoint__every=None)
    train(changed(recipe, train__epochs=1))
    assert steps_trained(recipe) == [4, 5, 6]
    assert_same_run(recipe, train(elsewhere(recipe)).recipe)


def test_a_run_that_a_hook_stopped_is_finished(tmp_path):
    recipe = make_recipe(tmp_path)
    run = Trainer(recipe)
    run.on_step_end = lambda metrics: metrics["step"] == 3
    run.train()
    assert steps_trained(recipe) == []
    shutil.rmtree(Path(recipe.output_dir, "final"))
    assert steps_trained(recipe) == [] and Path(recipe.output_dir, "final/model.safetensors").exists()
    assert steps_trained(changed(recipe, train__epochs=3)) == [4, 5, 6, 7, 8, 9]


def test_the_written_recipe_is_the_same_run(tmp_path):
    recipe = make_recipe(tmp_path, model__lora=LoraConfig(rank=2, targets=("q_proj", "up_proj")), optim__lr=None)
    train(recipe)
    main(arguments=["--config", f"{recipe.output_dir}/recipe.yaml", "--output_dir", elsewhere(recipe).output_dir])
    assert_same_run(recipe, elsewhere(recipe))


def test_a_run_that_kept_nothing_blocks_no_corrected_one(tmp_path):
    recipe = make_recipe(tmp_path, task="dpo", data__path=pairs(tmp_path / "pairs.jsonl"))
    crash(changed(recipe, model__name=tiny.save(tmp_path / "wrong", initializer_range=0.5), optim__lr=9.0), 2)
    assert Path(recipe.output_dir, "reference.json").exists()
    crash(recipe, 4)
    assert curve(recipe)[0] == (1, pytest.approx(0.693147, abs=1e-5))  # the model is its own reference
    assert steps_trained(recipe) == [3, 4]
    assert_same_run(recipe, train(elsewhere(recipe)).recipe)


@pytest.mark.parametrize("name", ["final/model.safetensors", "metrics.jsonl", "checkpoints/a.pt", "run.json"])
def test_foreign_content_is_never_overwritten(tmp_path, name):
    recipe = make_recipe(tmp_path)
    path = Path(recipe.output_dir, name)
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    assert f"{name.partition('/')[0]} " in refusal(recipe)


def test_a_final_folder_that_appeared_later_is_foreign_too(tmp_path):
    recipe = make_recipe(tmp_path)
    crash(recipe, 3)
    shutil.copytree(recipe.model.name, Path(recipe.output_dir, "final"))
    assert "final was not written by this run" in refusal(recipe)


def _refusal(recipe):
    with pytest.raises(UserError) as error:
        train(recipe)
    return str(error.value)


def test_two_live_runs_cannot_share_a_folder(tmp_path):
    recipe, messages = make_recipe(tmp_path), []
    run = Trainer(recipe)
    run.on_step_end = lambda metrics: metrics["step"] == 3 and messages.extend(on_ranks(2, _refusal, recipe))
    run.train()
    assert len(messages) == 2 and all("Another run is training" in message for message in messages)
    assert checkpoints(recipe) == ["step-00000004", "step-00000006"]


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=2)])
def test_a_ready_model_and_dataset_are_known_by_their_content(tmp_path, lora):
    named = make_recipe(tmp_path, model__lora=lora)
    recipe = changed(named, model__name=None, data__path=None)
    records = [json.loads(line) for line in Path(named.data.path).read_text().splitlines()]

    def ready(model=None, rows=records):
        dataset = datasets.Dataset.from_list(rows)
        return {"model": model or tiny.model(), "tokenizer": tiny.tokenizer(), "train_dataset": dataset}

    crash(recipe, 3, **ready())
    assert "the starting model had" in refusal(recipe, **ready(tiny.model(initializer_range=0.2)))
    assert "other samples" in refusal(recipe, **ready(rows=records[::-1]))
    in_a_notebook = tiny.model()
    crash(recipe, 6, **ready(in_a_notebook))
    assert steps_trained(recipe, **ready(in_a_notebook)) == [5, 6]
    assert_same_run(recipe, train(elsewhere(named)).recipe)


def test_extending_a_run_keeps_what_the_user_put_in_final(tmp_path, capfd):
    recipe = make_recipe(tmp_path, optim__schedule="constant", optim__warmup=0)
    train(changed(recipe, train__epochs=1))
    final = Path(recipe.output_dir, "final")
    (final / ".git").mkdir()
    theirs = {".git/HEAD": "main", "model.gguf": "GGUF", "README.md": "My card", "generation_config.json": "{}"}
    for name, text in theirs.items():
        (final / name).write_text(text)
    shutil.copy(Path(recipe.model.name, "model.safetensors"), final)
    replaced = (final / "model.safetensors").read_bytes()
    train(recipe)
    assert {name: (final / name).read_text() for name in theirs} == theirs
    assert [path.read_bytes() for path in final.glob("model.safetensors.yours-*")] == [replaced]
    assert "README.md has your changes" in capfd.readouterr().err
    assert_same_run(recipe, train(elsewhere(recipe)).recipe)


def test_a_run_replaces_its_own_files_even_without_a_list_of_them(tmp_path):
    recipe = make_recipe(tmp_path)
    train(changed(recipe, train__epochs=1))
    final = Path(recipe.output_dir, "final")
    notes = json.loads(final.with_name("run.json").read_text())
    names = set(notes.pop("final_files"))
    (final / "notes.txt").write_text("mine")
    final.with_name("run.json").write_text(json.dumps(notes))
    train(recipe)
    assert set(os.listdir(final)) == names | {"notes.txt"} and "6 steps" in (final / "README.md").read_text()


@pytest.mark.parametrize("lose", [os.remove, lambda path: os.truncate(path, 5000)])
def test_final_is_written_again_once_it_has_lost_its_weights(tmp_path, lose):
    recipe = make_recipe(tmp_path, train__max_steps=2)
    trained = train(recipe).model.state_dict()
    lose(Path(recipe.output_dir, "final/model.safetensors"))
    assert steps_trained(recipe) == []
    assert all(weight.equal(trained[name]) for name, weight in weights(recipe).items())


def test_a_failed_run_in_the_working_directory_claims_none_of_its_files(tmp_path, monkeypatch):
    recipe = make_recipe(tmp_path, output_dir=".", train__max_steps=2)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    crash(recipe, 1)
    theirs = {"recipe.yaml": "optim: {lr: 1}", "reference.json": '{"a": 1}'}
    for name, text in theirs.items():
        Path(name).write_text(text)
    dpo = changed(recipe, task="dpo", data__path=pairs(tmp_path / "pairs.jsonl"))
    assert "reference.json was not written by this run" in refusal(dpo)
    train(recipe)
    assert {name: Path(name).read_text() for name in theirs} == theirs
    assert "max_steps: 2" in Path("recipe.resolved.yaml").read_text()


def test_lines_of_others_in_the_metrics_stay(tmp_path):
    recipe = make_recipe(tmp_path)
    crash(recipe, 4)
    theirs = ['{"note": "new card"}', '{"step": "late"}', "[1]", "# by hand"]
    path = Path(recipe.output_dir, "metrics.jsonl")
    path.write_text(path.read_text() + "\n".join(theirs))
    train(recipe)
    found = path.read_text().splitlines()
    assert found[2:6] == theirs
    assert [json.loads(line)["step"] for line in found[:2] + found[6:]] == [1, 2, 3, 4, 5, 6]
    assert "<svg" in Path(recipe.output_dir, "report.html").read_text()


@pytest.mark.parametrize("other_data", [False, True])
def test_the_best_checkpoint_outlives_its_evaluation_data(tmp_path, other_data):
    recipe = make_recipe(tmp_path, checkpoint__keep=1)
    train(changed(recipe, train__epochs=1, data__eval_path=chats(tmp_path / "eval.jsonl", 2, 20)))
    held = chats(tmp_path / "other.jsonl", 2, 40) if other_data else None
    last = Trainer(changed(recipe, data__eval_path=held)).train()
    assert checkpoints(recipe) == ["step-00000003", "step-00000006"]
    assert ("eval_loss" in last) == other_data


def test_an_export_fills_an_empty_folder_in_place(tmp_path, monkeypatch):
    """A mount point and the working directory cannot be replaced."""
    recipe = train(make_recipe(tmp_path, train__max_steps=1)).recipe
    disk = tmp_path / "disk"
    (disk / "lost+found").mkdir(parents=True)
    inode = disk.stat().st_ino
    monkeypatch.chdir(disk)
    export(recipe, "--to", ".")
    assert disk.stat().st_ino == inode
    assert set(os.listdir()) == {"lost+found", *os.listdir(Path(recipe.output_dir, "final"))}


def test_dpo_into_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    data = pairs(tmp_path / "pairs.jsonl")
    train(make_recipe(tmp_path, task="dpo", data__path=data, output_dir="~/run", train__max_steps=1))
    assert {"reference.json", "final"} < set(os.listdir("run")) and not Path("~").exists()


def test_a_run_inside_its_data_folder_resumes(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    chats(data / "chats.jsonl", 11)
    recipe = make_recipe(tmp_path, data__path=str(data), output_dir=str(data / "run"))
    crash(recipe, 3)
    assert steps_trained(recipe) == [3, 4, 5, 6]
