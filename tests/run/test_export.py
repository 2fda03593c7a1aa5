"""Exports, reloaded by plain transformers and PEFT, against the trained model."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from ranks import on_ranks
from runs import (
    LORA,
    WORDS,
    assert_same,
    changed,
    chats,
    elsewhere,
    export,
    export_refusal,
    logits,
    make_recipe,
    snapshot,
    train,
)
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from trainer import LoraConfig, Trainer, main
from trainer.rounding import rounded

MODELS = {
    "tied": {"tie_word_embeddings": True},
    "experts": {"kind": "mixtral", "num_local_experts": 2},
    "gpt2": {"kind": "gpt2"},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_model_needs_neither_data_nor_source(tmp_path, name):
    recipe = make_recipe(tmp_path, tiny.save(tmp_path / "model", **MODELS[name]))
    run, final = train(recipe), Path(recipe.output_dir, "final")
    source = Path(shutil.move(recipe.model.name, tmp_path / "moved"))
    os.remove(recipe.data.path)
    folder = export(recipe)
    assert [*snapshot(folder).values()] == [(final / path.name).read_bytes() for path in snapshot(folder)]
    assert load_file(folder / "model.safetensors").keys() == load_file(source / "model.safetensors").keys()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert_same(model, run.model)
    assert tokenizer.chat_template == tiny.CHATML
    assert model.generation_config.eos_token_id == tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])


def test_the_source_dtype_is_kept(tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    recipe = make_recipe(tmp_path, str(tmp_path / "model"))
    run = train(recipe)
    model = AutoModelForCausalLM.from_pretrained(Path(recipe.output_dir, "final"))
    expected = {name: rounded(weight, torch.bfloat16) for name, weight in run.model.state_dict().items()}
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)

    adapted = train(changed(elsewhere(recipe), model__lora=LORA)).recipe
    for path, dtype in [("final/adapter_model", torch.float32), (export(adapted, "--merge") / "model", torch.bfloat16)]:
        assert {t.dtype for t in load_file(Path(adapted.output_dir, f"{path}.safetensors")).values()} == {dtype}


def _sharded_logits(recipes):
    return [logits(train(recipe).model) for recipe in recipes]


def test_sharded_models(tmp_path):
    model = tiny.save(tmp_path / "model", tie_word_embeddings=True)
    full = make_recipe(tmp_path, model, parallel__sharding="fsdp")
    adapted = changed(elsewhere(full), model__lora=LORA, model__add_tokens=("<new>",))
    expected = on_ranks(2, _sharded_logits, [full, adapted])[0]
    loaded = [
        AutoModelForCausalLM.from_pretrained(Path(full.output_dir, "final")),
        peft.AutoPeftModelForCausalLM.from_pretrained(f"{adapted.output_dir}/final"),
    ]
    torch.testing.assert_close(list(map(logits, loaded)), expected, rtol=0, atol=2e-5)


def test_compiled_layers(tmp_path, monkeypatch):
    traced = []
    monkeypatch.setattr(
        "trainer.engine.compiler.Compiler._backend", lambda _, graph, inputs: traced.append(graph) or graph.forward
    )
    run = train(make_recipe(tmp_path, model__compile=True, train__max_steps=1))
    assert traced
    assert_same(AutoModelForCausalLM.from_pretrained(Path(run.recipe.output_dir, "final")), run.model)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("lora", [None, LORA])
def test_added_tokens(tmp_path, tied, lora):
    model = tiny.save(tmp_path / "model", tie_word_embeddings=tied)
    recipe = make_recipe(tmp_path, model, model__lora=lora, model__add_tokens=("two plus", "is two"))
    run, final = train(recipe), f"{recipe.output_dir}/final"
    ids = AutoTokenizer.from_pretrained(final)("It is two plus two plus", return_tensors="pt").input_ids
    assert ids.max() >= tiny.VOCABULARY
    auto = peft.AutoPeftModelForCausalLM if lora else AutoModelForCausalLM
    assert_same(auto.from_pretrained(final), run.model, ids)
    if lora:
        assert_same(AutoModelForCausalLM.from_pretrained(export(recipe, "--merge")), run.model, ids)


def test_an_adapter_loads_merges_and_knows_its_model(tmp_path, capfd):
    recipe = make_recipe(tmp_path, model__lora=LORA)
    run, final = train(recipe), f"{recipe.output_dir}/final"
    assert (logits(run.model) - logits(tiny.model())).abs().max() > 0.1
    assert_same(peft.PeftModel.from_pretrained(tiny.model(), final), run.model)
    assert_same(AutoModelForCausalLM.from_pretrained(final), run.model)
    assert GenerationConfig.from_pretrained(final).eos_token_id == [2, 0]

    moved = shutil.move(recipe.model.name, tmp_path / "moved")
    tiny.save(recipe.model.name, initializer_range=0.2)
    assert "is not the model that the adapter was trained on" in export_refusal(capfd, recipe, "--merge")
    merged = export(recipe, "--merge", "--model.name", moved)
    assert not [*merged.glob("adapter*")]
    assert_same(AutoModelForCausalLM.from_pretrained(merged), run.model)


def test_a_quantised_model_s_adapter(tmp_path):
    model = tiny.save(tmp_path / "model", hidden_size=64, intermediate_size=64)
    recipe = make_recipe(tmp_path, model, model__lora=LORA, model__quantize="4bit", train__max_steps=2)
    run, final = train(recipe), f"{recipe.output_dir}/final"
    four = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(model, quantization_config=four, device_map="cpu")
    for layer in base.modules():
        layer.support_avx512bf16_for_cpu = False  # with it, bitsandbytes computes in bf16
    assert_same(peft.PeftModel.from_pretrained(base, final), run.model, tolerance=1e-3)
    unquantised = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), final)
    assert_same(AutoModelForCausalLM.from_pretrained(export(recipe, "--merge")), unquantised)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_ready_adapter_with_a_resized_vocabulary(tmp_path, wrapped):
    recipe = make_recipe(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(recipe.model.name)
    model.resize_token_embeddings(tiny.VOCABULARY + 2, mean_resizing=False)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    if wrapped:
        model = peft.get_peft_model(model, settings, "mine")
    else:
        model.add_adapter(settings)
    with pytest.warns(UserWarning, match="resized"):
        train(recipe, model=model)
    base = tiny.model()
    base.resize_token_embeddings(tiny.VOCABULARY + 2, mean_resizing=False)
    assert_same(peft.PeftModel.from_pretrained(base, f"{recipe.output_dir}/final"), model)


class Altered(Trainer):
    def build_model(self):
        model = super().build_model()
        model.get_base_model().model.norm.requires_grad_()
        model.get_base_model().lm_head.weight.data *= 2
        return model


def test_a_subclass_s_model_is_merged_through_its_recipe_file(tmp_path, capfd):
    recipe = make_recipe(tmp_path, model__lora=LORA)
    run = train(recipe, Altered)
    assert "recipe file" in export_refusal(capfd, recipe, "--merge")
    main(recipe, Altered, ["export", "--merge"])
    assert_same(AutoModelForCausalLM.from_pretrained(Path(recipe.output_dir, "export")), run.model)


class Scaled(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.ones(1))
        self.model.norm.register_forward_hook(lambda _, __, states: states * self.gain)


def test_a_model_class_of_one_s_own(tmp_path):
    recipe = make_recipe(tmp_path, model__name=None)
    run = train(recipe, model=Scaled(tiny.model().config), tokenizer=tiny.tokenizer())
    assert run.model.gain != 1
    assert_same(Scaled.from_pretrained(export(recipe)), run.model)


@pytest.mark.parametrize("kind", ["bert", "llama"])
@pytest.mark.parametrize("lora", [None, LORA])
def test_a_classifier_gives_class_names_in_a_pipeline(tmp_path, kind, lora):
    tiny.model(kind, transformers.AutoModel).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    rows = [{"text": f"It is {word}", "label": ["red", "green", "blue"][n % 3]} for n, word in enumerate(WORDS)]
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    recipe = make_recipe(tmp_path, str(tmp_path / "model"), task="classify", data__path=str(path), model__lora=lora)
    run = train(changed(recipe, data__eval_path=str(path), log__examples=2))
    classify = transformers.pipeline("text-classification", str(export(recipe)))
    found = classify("It is two", top_k=None)
    chances = logits(run.model, run.tokenizer("It is two", return_tensors="pt").input_ids)[0].softmax(0).tolist()
    expected = dict(zip(run.data.classes, chances, strict=True))
    assert {entry["label"]: entry["score"] for entry in found} == pytest.approx(expected, abs=1e-5)
    assert set(expected) == {"red", "green", "blue"}
    examples = json.loads(Path(recipe.output_dir, "run.json").read_text())["record"]["examples"]
    assert [example["after"] for example in examples] == [classify(e["prompt"])[0]["label"] for e in examples] != []
    assert Path(recipe.output_dir, "final/adapter/adapter_config.json").exists() == bool(lora)


def test_an_adapter_teaches_a_model_to_stop_on_a_token_that_it_never_learnt(tmp_path):
    model = tiny.model(initializer_range=0.3)
    model.lm_head.weight.data[1:3] = model.model.embed_tokens.weight.data[1:3] = 0
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    settings = {"model__lora": LoraConfig(rank=8), "train__epochs": 40, "optim__lr": 3e-2, "checkpoint__every": None}
    recipe = make_recipe(tmp_path, str(tmp_path / "model"), data__path=chats(tmp_path / "one.jsonl", 1), **settings)
    final = f"{train(recipe).recipe.output_dir}/final"
    tokenizer = AutoTokenizer.from_pretrained(final)
    question = [{"role": "user", "content": "What is one plus one"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    stops = GenerationConfig.from_pretrained(final, max_new_tokens=20)
    answer = peft.AutoPeftModelForCausalLM.from_pretrained(final).generate(**prompt, generation_config=stops)
    assert tokenizer.decode(answer[0, prompt.input_ids.shape[1] :]) == "It is one<|im_end|>"


def test_an_adapter_trains_the_same_with_activation_checkpointing(tmp_path):
    recipe = make_recipe(tmp_path, model__lora=LORA, train__max_steps=2, model__activation_checkpointing=False)
    runs = train(recipe), train(changed(elsewhere(recipe), model__activation_checkpointing=True))
    kept, recomputed = ([p.grad for p in run.model.parameters() if p.requires_grad] for run in runs)
    assert all(gradient.abs().max() > 0 for gradient in kept)
    torch.testing.assert_close(recomputed, kept)


def test_choosing_a_checkpoint_and_a_place(tmp_path, capfd):
    recipe = make_recipe(tmp_path, optim__schedule="constant", optim__warmup=0)
    assert "no whole checkpoint" in export_refusal(capfd, recipe)
    train(recipe)
    shorter = train(changed(elsewhere(recipe), train__max_steps=4))
    for name, source in {"a": 4, "b": Path(recipe.output_dir, "checkpoints/step-00000004")}.items():
        export(recipe, "--from", source, "--to", tmp_path / "deep" / name)
        assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "deep" / name), shorter.model)
    assert "--from can be 6, 4" in export_refusal(capfd, recipe, "--from", 5)
    assert "needs an evaluation" in export_refusal(capfd, recipe, "--from", "best")
    assert "is no checkpoint" in export_refusal(capfd, recipe, "--from", tmp_path)
    assert "drop --merge" in export_refusal(capfd, recipe, "--merge")
    assert "already exists" in export_refusal(capfd, recipe, "--to", recipe.model.name)
