"""An export is its source with new weights: the same names and files, changed only where training changed them."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import LORA, WORDS, assert_same, changed, export, make_recipe, train, weights
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from trainer import Task, Trainer
from trainer.checkpoint.side_files import edited

SIDE_FILES = ("tokenizer.model", "preprocessor_config.json", "LICENSE")


def read(folder, name):
    return json.loads(Path(folder, name).read_text())


def older_source(folder, end="<|im_end|>", template=tiny.CHATML):
    """Spelled as transformers 4 writes it, which is how most models are published."""
    tiny.save(folder, eos_token_id=tiny.tokenizer().convert_tokens_to_ids(end))
    with edited(folder / "config.json") as config:
        del config["rope_parameters"]
        config |= {"rope_theta": 130000.0, "rope_scaling": None, "torch_dtype": config.pop("dtype"), "own_key": 1}
    added = {str(token.pop("id")): token for token in read(folder, "tokenizer.json")["added_tokens"]}
    special = {"eos_token": end, "pad_token": "<|endoftext|>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added, **special}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | ({"chat_template": template} if template else {}))
    )
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    (folder / "chat_template.jinja").unlink()
    for name in (*SIDE_FILES, "train.jsonl", ".env", "README.md"):
        (folder / name).write_text("{}")
    return folder


@pytest.mark.parametrize("lora", [None, LORA])
def test_files_that_training_left_alone_keep_their_bytes(tmp_path, lora):
    source = older_source(tmp_path / "model")
    recipe = train(make_recipe(tmp_path, str(source), model__lora=lora, train__max_steps=1)).recipe
    folder = export(recipe, "--merge") if lora else Path(recipe.output_dir, "final")
    (folder / "packtune.json").unlink()
    same = {path.name for path in folder.iterdir() if path.read_bytes() == (source / path.name).read_bytes()}
    assert same == {path.name for path in source.iterdir()} - {"model.safetensors", "README.md", "train.jsonl", ".env"}
    assert not (folder / "train.jsonl").exists() and not (folder / ".env").exists()


def test_changes_are_spelled_as_the_source_spells_them(tmp_path):
    source = older_source(tmp_path / "model")
    (tmp_path / "new.jinja").write_text(tiny.CHATML + "{# new #}")
    settings = {"model__add_tokens": ("two plus",), "data__chat_template": str(tmp_path / "new.jinja")}
    model = AutoModelForCausalLM.from_pretrained(source, rope_parameters={"rope_type": "default", "rope_theta": 7e5})
    run = train(make_recipe(tmp_path, str(source), train__max_steps=1, **settings), model=model)
    folder = export(run.recipe, "--dtype", "bf16")
    changes = {"vocab_size": tiny.VOCABULARY + 1, "rope_theta": 7e5, "torch_dtype": "bfloat16"}
    assert read(folder, "config.json") == read(source, "config.json") | changes
    written = read(folder, "tokenizer_config.json")
    assert written["added_tokens_decoder"].pop(str(tiny.VOCABULARY))["content"] == "two plus"
    assert written == read(source, "tokenizer_config.json") | {"chat_template": tiny.CHATML + "{# new #}"}
    assert AutoTokenizer.from_pretrained(folder)("It two plus") == run.tokenizer("It two plus")


@pytest.mark.parametrize("lora", [None, LORA])
def test_a_base_model_that_is_taught_chatml_stops_in_every_tool(tmp_path, lora):
    source = older_source(tmp_path / "model", end="<|endoftext|>", template=None)
    (tmp_path / "chatml.jinja").write_text("{{ eos_token }}" + tiny.CHATML)
    settings = {"data__chat_template": str(tmp_path / "chatml.jinja"), "model__lora": lora, "train__max_steps": 1}
    run = train(make_recipe(tmp_path, str(source), **settings))
    folder = export(run.recipe, *(["--merge"] if lora else []))
    assert read(folder, "config.json")["eos_token_id"] == 2
    assert read(folder, "generation_config.json")["eos_token_id"] == [2, 0]
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        assert read(folder, name)["eos_token"] == "<|im_end|>"
    turns = [{"role": "user", "content": "Hello"}]
    assert AutoTokenizer.from_pretrained(folder).apply_chat_template(turns) == run.tokenizer.apply_chat_template(turns)
    assert run.tokenizer.eos_token == "<|endoftext|>"


def without_prefix(stored):
    return {key.removeprefix("transformer."): weight for key, weight in stored.items()}


def with_more(stored):
    """A second copy of the tied table, one weight in fp32, and one that transformers does not load."""
    stored = {key: weight.bfloat16() for key, weight in stored.items()}
    stored["model.norm.weight"] = stored["model.norm.weight"].float()
    return stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone(), "mtp.fc.weight": torch.randn(4, 4)}


@pytest.mark.parametrize("lora", [None, LORA])
@pytest.mark.parametrize(("kind", "restore"), [("gpt2", without_prefix), ("llama", with_more)])
def test_weights_keep_their_names_and_dtypes(tmp_path, kind, restore, lora):
    source = Path(tiny.save(tmp_path / "model", kind, tie_word_embeddings=True))
    stored = restore({key: weight.clone() for key, weight in load_file(source / "model.safetensors").items()})
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    run = train(make_recipe(tmp_path, str(source), model__lora=lora, train__max_steps=2))
    folder = export(run.recipe, *(["--merge"] if lora else []))
    written = load_file(folder / "model.safetensors")
    assert {key: weight.dtype for key, weight in written.items()} == {
        key: weight.dtype for key, weight in stored.items()
    }
    assert_same(AutoModelForCausalLM.from_pretrained(folder), run.model, tolerance=0.05)
    assert AutoConfig.from_pretrained(folder).tie_word_embeddings
    if kind == "llama":
        assert torch.equal(written["mtp.fc.weight"], stored["mtp.fc.weight"])
        assert torch.equal(written["lm_head.weight"], written["model.embed_tokens.weight"])


def test_what_only_a_lost_source_held_is_named(tmp_path, capfd):
    source = Path(tiny.save(tmp_path / "model"))
    save_file(tiny.model().state_dict() | {"mtp.fc.weight": torch.ones(2)}, source / "model.safetensors")
    run = train(make_recipe(tmp_path, str(source), train__max_steps=1))
    assert "mtp.fc.weight" in weights(run.recipe)
    source.rename(tmp_path / "moved")
    assert_same(AutoModelForCausalLM.from_pretrained(export(run.recipe)), run.model)
    assert "such as mtp.fc.weight" in capfd.readouterr().err


def test_a_ready_model_may_have_outlived_its_folder(tmp_path):
    recipe = make_recipe(tmp_path, train__max_steps=1)
    model = AutoModelForCausalLM.from_pretrained(recipe.model.name)
    tokenizer = AutoTokenizer.from_pretrained(recipe.model.name)
    shutil.rmtree(recipe.model.name)
    train(recipe, model=model, tokenizer=tokenizer)
    assert_same(AutoModelForCausalLM.from_pretrained(f"{recipe.output_dir}/final"), model)


def test_a_pickled_source_becomes_safetensors(tmp_path):
    source = Path(tiny.save(tmp_path / "model"))
    stored = tiny.model().state_dict() | {"mtp.fc.weight": torch.ones(2)}
    torch.save(stored, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    run = train(make_recipe(tmp_path, str(source), train__max_steps=1))
    torch.testing.assert_close(weights(run.recipe), stored | run.model.state_dict(), rtol=0, atol=0)


def test_a_decoder_classifier_without_a_pad_token_takes_batches(tmp_path):
    source = tiny.save(tmp_path / "model")
    with edited(Path(source, "tokenizer_config.json")) as settings:
        del settings["pad_token"]
    rows = [{"text": f"It is {word}", "label": ["red", "blue"][n % 2]} for n, word in enumerate(WORDS)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = make_recipe(tmp_path, source, task="classify", data__path=str(tmp_path / "rows.jsonl"), train__epochs=1)
    classify = transformers.pipeline("text-classification", f"{train(recipe).recipe.output_dir}/final")
    texts = ["It is", "It is two plus three"]
    alone = [classify(text)[0]["score"] for text in texts]
    assert [entry["score"] for entry in classify(texts, batch_size=2)] == pytest.approx(alone, abs=1e-5)


def test_a_task_of_one_s_own_exports_without_its_code(tmp_path):
    class Squared(Task):
        name = "squared"

        def token_loss(self, logits, targets):
            return super().token_loss(logits, targets).square()

    class Own(Trainer):
        task_class = Squared

    recipe = changed(make_recipe(tmp_path, model__lora=LORA, train__max_steps=1), task="squared")
    run = train(recipe, Own)
    assert_same(AutoModelForCausalLM.from_pretrained(export(recipe, "--merge")), run.model)
