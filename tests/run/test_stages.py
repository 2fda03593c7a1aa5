"""Going on from an adapter's folder, or from the model that a notebook has in hand."""

import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
from runs import LORA, assert_same, changed, crash, curve, elsewhere, export, logits, make_recipe, pairs, train
from transformers import AutoConfig, AutoModelForCausalLM

from trainer import LoraConfig, Trainer, UserError, main


def next_stage(recipe, adapter, name="second", **settings):
    return changed(elsewhere(recipe, name), **{"model__name": str(adapter), "model__lora": None, **settings})


def starting_logits(recipe):
    run, seen = Trainer(recipe), []
    run.on_train_start = lambda steps: seen.append(logits(run.model))
    run.train()
    return run, seen[0]


def test_sft_then_dpo_then_a_merge(tmp_path):
    source = tiny.save(tmp_path / "model", tie_word_embeddings=True)
    first = train(make_recipe(tmp_path, source, model__lora=LORA, model__add_tokens=("is one",), train__max_steps=3))
    settings = {"task": "dpo", "data__path": pairs(tmp_path / "pairs.jsonl"), "model__add_tokens": ()}
    recipe = next_stage(first.recipe, f"{first.recipe.output_dir}/final", **settings)
    second, starting = starting_logits(recipe)
    torch.testing.assert_close(starting, logits(first.model), rtol=0, atol=2e-5)
    assert curve(recipe)[0] == (1, pytest.approx(0.693147, abs=1e-5))  # the first adapter is the reference
    assert (logits(second.model) - starting).abs().max() > 0.01
    assert any(tiny.VOCABULARY in second.data.train[n].input_ids for n in range(len(second.data.train)))

    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(f"{recipe.output_dir}/final"), second.model)
    main(recipe, None, ["export", "--merge"])
    assert_same(AutoModelForCausalLM.from_pretrained(f"{recipe.output_dir}/export"), second.model)
    assert AutoConfig.from_pretrained(f"{recipe.output_dir}/export").eos_token_id == 2  # from the first stage
    assert "from an earlier adapter" in Path(recipe.output_dir, "export", "README.md").read_text()
    assert "from an earlier adapter" not in Path(first.recipe.output_dir, "final", "README.md").read_text()


def plain_adapter(recipe, folder, seed=0):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=3, target_modules=["v_proj"], modules_to_save=["norm"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(recipe.model.name), config)
    model.save_pretrained(folder)
    return model


def test_a_plain_peft_adapter_is_continued_and_resumed(tmp_path):
    recipe = make_recipe(tmp_path, optim__lr=None)
    adapter = plain_adapter(recipe, tmp_path / "adapter")
    stage = next_stage(recipe, tmp_path / "adapter")
    unbroken, starting = starting_logits(elsewhere(stage))
    torch.testing.assert_close(starting, logits(adapter), rtol=0, atol=2e-5)
    assert unbroken.recipe.optim.lr == 2e-4

    crash(stage, 4)
    plain_adapter(recipe, tmp_path / "other", seed=1)
    with pytest.raises(UserError, match="the starting model had"):
        train(changed(stage, model__name=str(tmp_path / "other")))
    train(stage)
    shutil.rmtree(tmp_path / "adapter")
    assert_same(AutoModelForCausalLM.from_pretrained(export(stage, "--merge")), unbroken.model)


class OwnAdapter(Trainer):
    def build_model(self):
        return peft.get_peft_model(super().build_model(), peft.LoraConfig(r=2, target_modules=["v_proj"]))


class OwnModel(Trainer):
    def build_model(self):
        return super().build_model()


@pytest.mark.parametrize(("kind", "lr"), [(OwnAdapter, 2e-4), (OwnModel, 2e-5)])
def test_the_default_rate_follows_the_model_that_an_override_builds(tmp_path, kind, lr):
    recipe = make_recipe(tmp_path, optim__lr=None)
    crash(recipe, 4, kind)
    train(recipe, kind)
    named = changed(elsewhere(recipe), optim__lr=lr)
    train(named, kind)
    assert curve(recipe, "lr") == curve(named, "lr")
    assert curve(recipe) == curve(named)


def test_an_override_goes_on_at_the_rate_that_its_run_stored(tmp_path):
    recipe = make_recipe(tmp_path, optim__lr=2e-5)
    crash(recipe, 4, OwnAdapter)
    train(changed(recipe, optim__lr=None), OwnAdapter)
    train(elsewhere(recipe), OwnAdapter)
    assert curve(recipe, "lr") == curve(elsewhere(recipe), "lr")


def test_an_adapter_that_cannot_be_continued_says_why(tmp_path):
    recipe = make_recipe(tmp_path)
    plain_adapter(recipe, tmp_path / "adapter")
    stage = next_stage(recipe, tmp_path / "adapter")

    def refusal(**settings):
        with pytest.raises(UserError) as error:
            train(changed(stage, **settings))
        return str(error.value)

    assert "already has an adapter with rank 3" in refusal(model__lora=LoraConfig())
    assert "no rows for model.add_tokens" in refusal(model__add_tokens=("<new>",))
    tiny.save(recipe.model.name, num_hidden_layers=1)
    assert "no place for" in refusal()
    tiny.save(recipe.model.name, hidden_size=64)
    assert "does not fit" in refusal()
    shutil.rmtree(recipe.model.name)
    assert "which is not there" in refusal()


def test_a_ready_peft_model_gets_the_rate_of_adapters(tmp_path):
    recipe = make_recipe(tmp_path, optim__lr=None, optim__warmup=0, train__max_steps=1)
    assert Trainer(recipe, model=plain_adapter(recipe, tmp_path / "adapter")).train()["lr"] == 2e-4


@pytest.mark.parametrize("other", [LoraConfig(rank=4), LoraConfig(rank=2, targets="q_proj"), LoraConfig(2, alpha=9)])
def test_a_model_in_hand_takes_no_other_adapter(tmp_path, other):
    recipe = make_recipe(tmp_path, model__lora=LORA, train__max_steps=1)
    model = AutoModelForCausalLM.from_pretrained(recipe.model.name)
    train(recipe, model=model)
    with pytest.raises(UserError, match="already has an adapter"):
        train(changed(elsewhere(recipe), model__lora=other), model=model)


@pytest.mark.parametrize(("task", "lora"), [("sft", None), ("sft", LORA), ("dpo", None)])
def test_a_finished_run_gives_a_fresh_model_its_weights(tmp_path, task, lora):
    recipe = make_recipe(tmp_path, task=task, model__lora=lora, train__max_steps=2)
    if task == "dpo":
        recipe = changed(recipe, data__path=pairs(tmp_path / "pairs.jsonl"))
    trained, fresh = (AutoModelForCausalLM.from_pretrained(recipe.model.name) for _ in range(2))
    metrics = Trainer(recipe, model=trained).train()
    for _ in range(2):  # the second time, it has trained weights already
        assert Trainer(recipe, model=fresh).train() == metrics
        assert_same(fresh, trained, tolerance=0)
    if task == "dpo":
        with pytest.raises(UserError, match="yours has trained"):
            train(changed(recipe, train__max_steps=4), model=fresh)
    shutil.rmtree(Path(recipe.output_dir, "checkpoints"))
    with pytest.raises(UserError, match="last checkpoint is gone"):
        train(recipe, model=AutoModelForCausalLM.from_pretrained(recipe.model.name))
