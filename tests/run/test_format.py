"""Format 1, written here by hand as docs/checkpoints.md gives it. If this fails, users' checkpoints no longer open."""

import hashlib
import json
from pathlib import Path

import datasets
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from trainer import BatchConfig, OptimConfig, Recipe, TrainConfig, Trainer, main

IDS = [5, 9, 11, 4, 30, 2]
RECORD = {
    "id": "0123456789ab",
    "recipe": {"seed": 0, "task": "sft", "batch": {}, "optim": {"lr": 0.01}, "train": {"max_steps": 2}},
    "model": "weights 931b632bada27fa8",
    "data": {"train_dataset": "c60850a978bb22f0ac74bef1016c61f5f54df3da509d4c1b09c7cb91a8a53c88"},
    "eval_data": "cf1cbb66a638b4860a516671fb74850e",
    "steps": 2,
    "step": 1,
    "stopped": False,
    "latest": {"step": 1, "loss": 5.0},
    "evals": [],
    "since_best": 0,
    "tokens": {"real": 6, "trained": 5, "computed": 6, "padding": 0},
    "worst": [],
    "examples": [],
}
MODEL = {
    "base": "",
    "revision": None,
    "dtype": "float32",
    "quantized": False,
    "own_build": False,
    "architecture": "LlamaForCausalLM",
    "rows": 320,
    "classes": [],
    "stop_tokens": [],
    "adapter": None,
}


def starting_model():
    """Its weights owe nothing to a random generator, so its fingerprint is the same everywhere."""
    model = tiny.model()
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) * 37 % 61 - 30).view_as(weight) / 128
    return model


def trainer_for(folder):
    optim = OptimConfig(lr=0.01, schedule="constant", warmup=0, max_grad_norm=0)
    recipe = Recipe(str(folder), batch=BatchConfig(samples_per_step=1), optim=optim, train=TrainConfig(max_steps=2))
    rows = datasets.Dataset.from_list([{"input_ids": IDS, "labels": IDS}])
    return Trainer(recipe, starting_model(), tiny.tokenizer(), rows)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()
    optimizer.step()


@pytest.fixture
def reference(tmp_path):
    """Plain PyTorch after one step, saved as two FSDP ranks would save it."""
    model = starting_model()
    step(model, optimizer := torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0))
    folder = tmp_path / "checkpoints" / "step-00000001"
    model.config.save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    files, entries = [{}, {}], {}
    for name, weight in model.named_parameters():
        state = {f"optimizer/{name}/{key}": value for key, value in optimizer.state[weight].items()}
        entries[name] = {"dict": [[key.rpartition("/")[2], {"tensor": key}] for key in state]}
        for key, tensor in (state | {f"weights/{name}": weight.detach()}).items():
            for file, piece in zip(files, tensor.chunk(2) if tensor.ndim else [tensor], strict=False):
                file[key] = piece.clone()
    for rank, file in enumerate(files):
        save_file(file, folder / f"rank-0000{rank}-0000.safetensors")
    training = {
        "trained": [f"weights/{name}" for name in entries],
        "optimizer": "AdamW",
        "state": entries,
        "groups": {"list": [{"dict": []}, {"dict": []}]},
        "loss_scale": None,
        "skipped": 0,
    }
    (folder / "state.json").write_text(
        json.dumps({"format": 1, "record": RECORD, "model": MODEL, "training": training})
    )
    paths = sorted(filter(Path.is_file, folder.rglob("*")))
    sums = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(folder)}\n" for path in paths]
    (folder / "SHA256SUMS").write_text("".join(sums))
    return model, optimizer


def test_it_exports(tmp_path, reference):
    main(arguments=["export", "--output_dir", str(tmp_path)])
    exported = load_file(tmp_path / "export" / "model.safetensors")
    torch.testing.assert_close(exported, reference[0].state_dict(), rtol=0, atol=0)


def test_it_resumes(tmp_path, reference):
    trainer_for(tmp_path).train()
    step(*reference)
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [2]
    final = load_file(tmp_path / "final" / "model.safetensors")
    torch.testing.assert_close(final, reference[0].state_dict(), rtol=0, atol=1e-4)
