"""`verify` passes a right layout, and catches planted faults."""

from dataclasses import replace
from unittest.mock import patch

import exact
import numpy as np
import pytest
import tiny
import torch
from ranks import on_ranks

from trainer import Trainer, main
from trainer.commands.verify import verify
from trainer.data.batching import collate
from trainer.model import linear_kernels
from trainer.parallel import exchange
from trainer.parallel.gradients import Gradients


def verified(folder, fault=None, model=None, data=None, **settings):
    recipe = exact.recipe(folder, data or exact.records(), **settings)

    class Faulty(Trainer):
        def on_train_start(self, steps):  # after the probe, which would catch some faults first
            if fault:
                (FAULTS | SMALL_FAULTS)[fault]().start()

    try:
        return verify(Faulty(recipe, exact.build(**model or {}), tiny.tokenizer()))
    finally:
        patch.stopall()


def leak(segments=collate.segments):
    return patch.object(collate, "segments", lambda queries, keys, gather: segments([sum(queries)], [sum(keys)], None))


def shift_after_sharding(shard=exchange.shard):
    def without_the_edge(*inputs):
        batch = shard(*inputs)
        inside = (batch.targets.positions[batch.targets.uses] < batch.input_ids.numel() - 1).nonzero()[:, 0]
        targets = replace(batch.targets, uses=batch.targets.uses[inside], samples=batch.targets.samples[inside])
        return replace(batch, targets=targets)

    return patch.object(exchange, "shard", without_the_edge)


FAULTS = {"leak": leak, "no reduction": lambda: patch.object(Gradients, "reduce"), "shift": shift_after_sharding}


def a_tenth_lost(reduce=Gradients.reduce):
    return patch.object(Gradients, "reduce", lambda self: (reduce(self), self.scale(0.9)))


def fp8_scale(product=linear_kernels._fp8_product):
    return patch.object(linear_kernels, "_fp8_product", lambda left, right, scale: product(left, right, 1.08 * scale))


SMALL_FAULTS = {"a tenth lost": a_tenth_lost, "fp8 scale": fp8_scale}


def all_cases(folder):
    shard, results = {"parallel__sequence": 2, "batch__tokens_per_device": 21}, {}
    for fault in (None, *FAULTS):
        results[fault] = verified(folder, fault, **shard)
    results["fsdp"] = verified(folder, model__lora__rank=4, parallel__sharding="fsdp", **shard)
    return results


def test_on_two_ranks(tmp_path):
    wanted = {None: True, "fsdp": True, "leak": False, "no reduction": False, "shift": False}
    assert on_ranks(2, all_cases, tmp_path) == [wanted] * 2


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_tolerance_suits_the_precision(tmp_path, precision):
    assert verified(tmp_path, model__precision=precision)
    assert not verified(tmp_path, "leak", model__precision=precision)
    assert not verified(tmp_path, "a tenth lost", model__precision=precision)


@pytest.mark.parametrize(
    "model", [{"attention_dropout": 0.5}, {"kind": "mixtral", "output_router_logits": True}], ids=str
)
def test_what_depends_on_the_layout_by_nature_is_left_out(tmp_path, model):
    assert verified(tmp_path, model=model)


def test_the_command_prints_groups_and_sets_the_exit_code(tmp_path, capsys):
    recipe = exact.recipe(tmp_path, exact.records(), model__name=tiny.save(tmp_path / "model"))
    main(recipe, arguments=["verify"])
    assert "model.layers.*.mlp.up_proj.weight" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()
    with (
        patch.object(
            torch.Tensor,
            "index_select",
            lambda self, dim, index: torch.index_select(self, dim, index.flip(0) if self.requires_grad else index),
        ),
        pytest.raises(SystemExit, match="1"),
    ):
        main(recipe, arguments=["verify"])


def test_dpo_in_bf16_with_long_answers(tmp_path):
    random = np.random.default_rng(0)

    def text(words):
        return " ".join(random.choice(tiny.TEXT.split(), words))

    pairs = [{"prompt": text(5), "chosen": text(150), "rejected": text(150)} for _ in range(2)]
    settings = {"data": pairs, "task": "dpo", "model__precision": "bf16", "dpo__beta": 1.0}
    assert verified(tmp_path, **settings)
    assert not verified(tmp_path, "leak", **settings)


def test_fp8_hides_no_fault(tmp_path):
    settings = {"model": {"lora": True}, "model__precision": "fp8", "model__lora__rank": 4}
    assert verified(tmp_path, **settings)
    assert not verified(tmp_path, "a tenth lost", **settings)
    assert not verified(tmp_path, "fp8 scale", **settings)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_the_reference_owes_nothing_to_quantised_layers(tmp_path, bits):
    bnb = pytest.importorskip("bitsandbytes")
    name = tiny.save(tmp_path / "model", hidden_size=64, intermediate_size=128)
    recipe = exact.recipe(tmp_path, exact.records(), model__name=name, model__quantize=bits, model__lora__rank=4)
    assert verify(Trainer(recipe))
    layer = {"4bit": bnb.nn.Linear4bit, "8bit": bnb.nn.Linear8bitLt}[bits]
    right = layer.forward
    with patch.object(layer, "forward", lambda self, states: right(self, states.lerp(states.detach(), 0.3))):
        assert not verify(Trainer(recipe))


def test_it_reads_weights_and_extras(tmp_path):
    class Stressed(Trainer):
        def render(self, record):
            types = {"token_type_ids": np.arange(len(record["input_ids"])) % 3}
            return [replace(sample, extras=types) for sample in super().render(record)]

        def token_loss(self, logits, targets, token_type_ids):
            return token_type_ids * exact.cross_entropy(logits, targets)

    data = [record | {"weight": 1 + number} for number, record in enumerate(exact.records())]
    assert verify(Stressed(exact.recipe(tmp_path, data), exact.build(), tiny.tokenizer()))
