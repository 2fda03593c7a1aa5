"""One step through the trainer, and the reference it must match: each sample alone through the stock model."""

import copy
import json
import os
from pathlib import Path

import numpy as np
import peft
import tiny
import torch
from torch.distributed.tensor import DTensor

from trainer import DataConfig, OptimConfig, Recipe, Trainer
from trainer.commands.flags import _with

FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 7},
    "gemma2": {"head_dim": 8, "sliding_window": 7, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {"head_dim": 8, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 7},
    "bloom": {},
    "falcon": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "phimoe": {"num_local_experts": 4, "sliding_window": 7, "router_jitter_noise": 0.0},
}


def build(kind="llama", lora=False, **changes):
    model = tiny.model(kind, **FAMILIES.get(kind, {}) | changes)
    if lora:  # with both halves non-zero, so that both have gradients
        config = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return model


def records(lengths=(30, 3, 17, 41, 8, 23, 12), seed=0):
    random, made = np.random.default_rng(seed), []
    for length in lengths:
        ids, prompt = random.integers(0, tiny.VOCABULARY, length).tolist(), int(random.integers(1, length))
        made.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return made


def tree(seed, count=9):
    """Samples that branch off one another, repeat one another, or end where another goes on."""
    random, made = np.random.default_rng(seed), []
    texts = [random.integers(0, tiny.VOCABULARY, 40).tolist()]
    while len(texts) < count:
        parent = texts[random.integers(len(texts))]
        kept = len(parent) if random.random() < 0.4 else random.integers(10, len(parent) + 1)
        texts.append(parent[:kept] + random.integers(0, tiny.VOCABULARY, random.choice([0, 1, 9, 20])).tolist())
    for ids in texts:
        made.append({"input_ids": ids, "labels": [t if random.random() < 0.6 else -100 for t in ids[:-1]] + ids[-1:]})
    return made


def recipe(folder, data, **settings):
    """Settings are flags with `__` for the dot. The rate is 0 and nothing is clipped, so gradients stay raw."""
    path = Path(folder, f"data{os.getpid()}.jsonl")
    path.write_text("".join(json.dumps(record) + "\n" for record in data))
    base = Recipe(str(Path(folder, "run")), data=DataConfig(str(path)), optim=OptimConfig(lr=0.0, max_grad_norm=0))
    return changed(base, **settings)


def changed(base, **settings):
    return _with(base, {name.replace("__", "."): value for name, value in settings.items()})


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    whole = {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in found.items()}
    return {name: grad.detach().float().cpu().clone() for name, grad in whole.items() if grad is not None}


def ready(folder, model, data, kind=Trainer, **settings):
    trainer = kind(recipe(folder, data, **settings), copy.deepcopy(model), tiny.tokenizer())
    trainer.set_up()
    return trainer


def step(folder, model, data, kind=Trainer, **settings):
    trainer = ready(folder, model, data, kind, **settings)
    return trainer.train_step(), gradients(trainer.model)


def cross_entropy(logits, targets):
    return -logits.log_softmax(-1)[range(len(targets)), targets]


def stock(model):
    model = copy.deepcopy(model).eval()
    model.config._attn_implementation = "eager"
    return model


def losses(model, record, token_loss=cross_entropy):
    ids, labels = (torch.tensor(record[name], device=model.device) for name in ("input_ids", "labels"))
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return token_loss(logits[labels[1:] != -100], labels[1:][labels[1:] != -100])


def reference(model, data, token_loss=cross_entropy, average="token"):
    model = stock(model)
    each = [losses(model, record, token_loss) for record in data]
    loss = torch.cat(each).mean() if average == "token" else torch.stack([part.mean() for part in each]).mean()
    loss.backward()
    return loss.item(), gradients(model)


def assert_matches(found, expected, tolerance=1e-5):
    (metrics, grads), (loss, wanted) = found, expected
    total = torch.cat([grad.flatten() for grad in wanted.values()]).double().norm().item()
    assert abs(metrics["loss"] - loss) <= tolerance * abs(loss)
    assert abs(metrics.get("grad_norm", total) - total) <= tolerance * total
    for name, grad in grads.items():
        want = wanted.get(name, torch.zeros_like(grad))
        # The floor is for gradients that are zero by nature, such as a key bias's.
        assert (grad - want).norm() <= tolerance * max(want.norm(), 1e-2 * total), name
    assert set(wanted) <= set(grads)


class Smoothed(Trainer):
    def token_loss(self, logits, targets):
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none", label_smoothing=0.2)


def smoothed(logits, targets):
    return 0.8 * cross_entropy(logits, targets) - 0.2 * logits.log_softmax(-1).mean(-1)


def logged(folder):
    return [json.loads(line) for line in Path(folder, "run", "metrics.jsonl").read_text().splitlines()]
