"""What rounding and merging do to an export's weights, and the check that compares it with the trained model."""

import copy
import json
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from runs import LORA, assert_same, bf16_source, chats, export, make_recipe, pairs, train, weights
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from trainer import LoraConfig, Trainer, UserError
from trainer.checkpoint.spot_check import SpotCheck
from trainer.rounding import rounded

WIDE = {"hidden_size": 128, "intermediate_size": 256}  # so that rounding errors have room to cancel


def kept(written, run):
    """The share of the run's gain in the log-probability of its answers that a model has."""
    samples = [run.data.train[n] for n in range(0, len(run.data.train), run.task.schema.group_size)]

    @torch.no_grad()
    def loss(model):
        return sum(model(torch.tensor(s.input_ids)[None], labels=torch.tensor(s.labels)[None]).loss for s in samples)

    before = loss(AutoModelForCausalLM.from_pretrained(run.recipe.model.name, dtype=torch.float32))
    return float((before - loss(written.float())) / (before - loss(run.model)))


def dtypes(folder):
    return {tensor.dtype for path in Path(folder).glob("*.safetensors") for tensor in load_file(path).values()}


def card(folder):
    return Path(folder, "README.md").read_text()


@pytest.mark.parametrize("name", ["sft", "dpo", "lora"])
def test_a_short_run_on_bf16_weights_survives_its_export(tmp_path, name):
    settings = {
        "sft": {"optim__lr": 2e-5},
        "dpo": {"optim__lr": 2e-5, "task": "dpo", "data__path": pairs(tmp_path / "pairs.jsonl")},
        "lora": {"optim__lr": 2e-4, "model__lora": LoraConfig()},
    }
    source = bf16_source(tmp_path / "model", **WIDE)
    run = train(make_recipe(tmp_path, source, **settings[name]))
    folder = export(run.recipe, "--merge") if name == "lora" else Path(run.recipe.output_dir, "final")
    assert dtypes(folder) == {torch.bfloat16}
    assert kept(AutoModelForCausalLM.from_pretrained(folder), run) == pytest.approx(1, abs=0.05)
    nearest = copy.deepcopy(run.model)
    nearest = nearest.merge_and_unload() if name == "lora" else nearest
    for weight in nearest.parameters():
        weight.data = weight.data.bfloat16()
    assert kept(nearest, run) < 0.9  # or this test would prove nothing


def test_a_merge_is_the_fp32_sum_rounded_once(tmp_path):
    source = bf16_source(tmp_path / "model")
    run = train(make_recipe(tmp_path, source, model__lora=LoraConfig(rank=2, targets="q_proj,up_proj")))
    expected = load_file(f"{source}/model.safetensors")
    adapter = weights(run.recipe)
    for key in [key for key in expected if "q_proj" in key or "up_proj" in key]:
        a, b = (adapter[f"base_model.model.{key.removesuffix('weight')}lora_{part}.weight"] for part in "AB")
        expected[key] = rounded(expected[key].float() + 2 * (b @ a), torch.bfloat16)
    torch.testing.assert_close(load_file(export(run.recipe, "--merge") / "model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize("targets", ["lm_head", "embed_tokens", "lm_head,embed_tokens,q_proj"])
def test_an_adapter_on_a_tied_weight_merges(tmp_path, targets):
    source = tiny.save(tmp_path / "model", tie_word_embeddings=True)
    run = train(make_recipe(tmp_path, source, model__lora=LoraConfig(rank=2, targets=targets), train__max_steps=3))
    folder = export(run.recipe, "--merge")
    assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] is False
    assert_same(AutoModelForCausalLM.from_pretrained(folder), run.model)


def test_the_dtype_can_be_chosen(tmp_path):
    run = train(make_recipe(tmp_path, bf16_source(tmp_path / "model"), train__max_steps=2))
    for flag, dtype in {"fp32": torch.float32, "fp16": torch.float16}.items():
        export(run.recipe, "--dtype", flag, "--to", tmp_path / flag)
        expected = {name: rounded(weight, dtype) for name, weight in run.model.state_dict().items()}
        found = AutoModelForCausalLM.from_pretrained(tmp_path / flag).state_dict()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("stored", "precision"), [(torch.float32, "bf16"), (torch.bfloat16, "fp16")])
def test_frozen_weights_keep_their_bits(tmp_path, capfd, stored, precision):
    model = tiny.model()
    model.model.embed_tokens.weight.data[0] *= 1e-6  # below fp16's range
    model.to(stored).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    settings = {"model__precision": precision, "model__freeze": ("embed_tokens", "layers.0"), "train__max_steps": 2}
    recipe = train(make_recipe(tmp_path, str(tmp_path / "model"), **settings)).recipe
    same = {name for name, weight in weights(recipe).items() if torch.equal(weight, model.state_dict()[name])}
    assert same == {name for name in model.state_dict() if "embed_tokens" in name or "layers.0." in name}

    (tmp_path / "model").rename(tmp_path / "moved")
    export(recipe)
    assert "are written as the run held them" in capfd.readouterr().err
    export(recipe, "--to", tmp_path / "again", "--model.name", tmp_path / "moved")
    torch.testing.assert_close(load_file(tmp_path / "again/model.safetensors"), weights(recipe), rtol=0, atol=0)


def test_an_export_that_falls_short_is_written_in_fp32(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("trainer.checkpoint.weights.rounded", torch.Tensor.to)
    source = bf16_source(tmp_path / "model", **WIDE)
    run = train(make_recipe(tmp_path, source, optim__lr=2e-5, data__eval_path=chats(tmp_path / "eval.jsonl", 2)))
    final = Path(run.recipe.output_dir, "final")
    assert "In bfloat16, the written model falls short" in capfd.readouterr().err
    assert dtypes(final) == {torch.float32} and "Evaluation: loss" in card(final)
    assert_same(AutoModelForCausalLM.from_pretrained(final), run.model)

    asked_for = export(run.recipe, "--dtype", "bf16")
    assert "falls short" in capfd.readouterr().err and dtypes(asked_for) == {torch.bfloat16}
    assert "Evaluation" not in card(asked_for) and "not quite the model that was trained" in card(asked_for)


def test_code_that_an_export_lacks_is_noticed(tmp_path, capfd):
    class Hooked(Trainer):
        def build_model(self):
            model = super().build_model()
            model.model.norm.register_forward_hook(lambda _, __, states: states * 3)
            return model

    run = train(make_recipe(tmp_path, data__eval_path=chats(tmp_path / "eval.jsonl", 2)), Hooked)
    assert "falls short" in capfd.readouterr().err and "Evaluation" not in card(f"{run.recipe.output_dir}/final")


@pytest.mark.parametrize("seed", range(5))
def test_the_verdict_tells_a_loss_from_noise(seed):
    starting, change, noise = torch.randn(3, 400, generator=torch.Generator().manual_seed(seed)) / 10
    check = SpotCheck([], starting.tolist(), (starting + change).tolist())
    for share, spread, short in [(1, 0, False), (1, 0.3, False), (0.85, 0.1, True), (0, 0, True), (1, 50, True)]:
        verdict = check.judge((starting + share * change + spread * noise).tolist(), torch.float32)
        assert verdict.falls_short == short
        assert verdict.kept == pytest.approx(share, abs=0.2 * spread + 1e-5)
    assert check.judge([float("nan")] * 400, torch.float32).falls_short


def test_a_base_stored_in_four_bits(tmp_path):
    four = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    whole = tiny.save(tmp_path / "whole", hidden_size=64, intermediate_size=64)
    source = tmp_path / "model"
    AutoModelForCausalLM.from_pretrained(whole, quantization_config=four, device_map="cpu").save_pretrained(source)
    tiny.tokenizer().save_pretrained(source)
    with pytest.raises(UserError, match="lora"):
        train(make_recipe(tmp_path, str(source)))
    run = train(make_recipe(tmp_path, str(source), model__lora=LORA, train__max_steps=2))
    merged = export(run.recipe, "--merge")
    assert load_file(merged / "model.safetensors").keys() == load_file(f"{whole}/model.safetensors").keys()
    assert_same(AutoModelForCausalLM.from_pretrained(merged), run.model, tolerance=1e-3)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["norm"], "bias": "all"}])
def test_other_kinds_of_adapter_merge_exactly(tmp_path, options):
    recipe = make_recipe(tmp_path, bf16_source(tmp_path / "model", attention_bias=True), train__max_steps=2)
    base = AutoModelForCausalLM.from_pretrained(recipe.model.name)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], **options))
    train(recipe, model=model)
    assert_same(AutoModelForCausalLM.from_pretrained(export(recipe, "--merge", "--dtype", "fp32")), model)


def test_a_large_export_is_sharded(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.checkpoint.weights.LEAST_SHARD_BYTES", 50_000)
    monkeypatch.setattr("trainer.checkpoint.weights.spare_memory", lambda: 0)
    run = train(make_recipe(tmp_path, train__max_steps=1))
    final = Path(run.recipe.output_dir, "final")
    assert len([*final.glob("model-*.safetensors")]) > 2
    assert_same(AutoModelForCausalLM.from_pretrained(final), run.model)


def test_the_card_names_no_path(tmp_path):
    held = tuple(chats(tmp_path / f"secret-{n}.jsonl", 2, 20 * n) for n in (1, 2))
    run = Trainer(make_recipe(tmp_path, data__eval_path=held, train__max_steps=1))
    loss = run.train()["eval_loss"]
    text = card(f"{run.recipe.output_dir}/final")
    assert f"loss {loss:.4g}" in text and "secret" not in text and tmp_path.name not in text
