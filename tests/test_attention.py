"""The fused attention kernels: what they are told, how they are chosen, and what happens when one is wrong."""

import os
from dataclasses import replace
from unittest.mock import Mock

import exact
import numpy as np
import pretend
import pytest
import test_classify
import torch
from exact import assert_matches, build, records, reference
from ranks import on_ranks
from torch.nn.attention.flex_attention import create_mask

from trainer import Collator, Sample
from trainer.data.batching import collate
from trainer.model.attention import by_segment, choose, flex
from trainer.model.attention.rule import Rule

ALL = ("flash", "memory-efficient", "flex")


def checked_step(folder, model, data, **settings):
    """The kernels that the step ran on, once it has matched the reference."""
    trainer = exact.ready(folder, model, data, **settings)
    pretend.calls.clear()
    assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(model, data))
    return {choice.kernel for choice in trainer.engine.network.attention_choices}


@pytest.mark.parametrize("data", [records(), exact.tree(0)], ids=["apart", "shared"])
@pytest.mark.parametrize(
    ("kind", "offered", "chosen"),
    [
        ("llama", ALL, {"flash"}),
        ("mistral", ALL, {"flash"}),
        ("gpt_oss", ALL, {"flash"}),
        ("gemma2", ALL, {"flex"}),
        ("llama", ALL[1:], {"memory-efficient"}),
        ("gemma3_text", ALL[1:], {"memory-efficient", "flex"}),
        ("gpt_oss", ALL[1:], {"flex"}),
    ],
)
def test_each_rule_gets_the_fastest_kernel_that_torch_offers(tmp_path, monkeypatch, kind, offered, chosen, data):
    pretend.use_kernels(monkeypatch, *offered)
    assert checked_step(tmp_path, build(kind), data) == chosen
    if chosen in ({"flash"}, {"memory-efficient"}):
        assert list(pretend.calls.values()) == [2, 2]  # one call for each layer, forward and backward


def laid_out(folder, kernel, layout):
    with pytest.MonkeyPatch.context() as monkeypatch:
        pretend.use_kernels(monkeypatch, kernel)
        for model, data in ((build("gpt_oss"), records()), (build(num_key_value_heads=1), exact.tree(0))):
            checked_step(folder, model, data, **layout)
        assert pretend.calls
        return test_classify.check(folder, ["modernbert", "modernbert, mean"], **layout)


def on_two_ranks(folder):
    return [laid_out(folder, kernel, {"parallel__sequence": 2}) for kernel in ALL[:2]]


def test_shards_and_encoders(tmp_path):
    assert laid_out(tmp_path, "flash", {})
    assert on_ranks(2, on_two_ranks, tmp_path) == [[True, True]] * 2


@pytest.mark.parametrize("offered", [(), ("flash",), ("memory-efficient",)], ids=str)
def test_gathered_keys_are_not_kept(tmp_path, monkeypatch, offered):
    pretend.use_kernels(monkeypatch, *offered)
    data = [{"input_ids": [*range(100), n], "labels": [-100] * 100 + [n]} for n in range(100, 108)]
    engine = exact.ready(tmp_path, build(), data).engine
    batch, kept = Collator(share_prefixes=True)(data), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape), lambda _: None):
        engine.network.hidden(batch)
    assert len(batch.segments.gather) == 808 and any(108 in shape for shape in kept)
    assert not any(808 in shape for shape in kept)


@pytest.mark.parametrize("keeps_keys", [True, False])
def test_the_cpu_repeats_attention_only_if_the_plan_keeps_no_keys(tmp_path, monkeypatch, keeps_keys):
    data = [{"input_ids": [*range(100), n], "labels": [-100] * 100 + [n]} for n in range(100, 108)]
    model = build()
    trainer = exact.ready(tmp_path, model, data)
    assert trainer.engine.plan.keeps_keys
    trainer.engine.follow(replace(trainer.engine.plan, keeps_keys=keeps_keys))
    attend = Mock(wraps=by_segment._each)
    monkeypatch.setattr(by_segment, "_each", attend)
    exact.assert_matches((trainer.train_step(), exact.gradients(trainer.model)), exact.reference(model, data))
    assert attend.call_count == model.config.num_hidden_layers * (1 if keeps_keys else 2)


@pytest.mark.parametrize("seed", range(8))
def test_flex_visits_every_block_that_its_mask_needs(monkeypatch, seed):
    monkeypatch.setattr(flex, "BLOCK", 8)
    random = np.random.default_rng(seed)
    rule = Rule(causal=seed % 4 > 0, scale=None, dropout=0.0, window=[None, 11][seed % 2], softcap=None)
    texts = [np.r_[np.arange(random.integers(0, 40)), random.integers(0, 9, random.integers(1, 30))] for _ in range(6)]
    batch = Collator(share_prefixes=rule.causal)([Sample(text, text) for text in texts])
    queries, keys = batch.input_ids.numel(), sum(batch.segments.keys)
    blocks = flex.block_mask(batch.segments, rule, queries, keys)
    needed = create_mask(blocks.mask_mod, 1, 1, queries, keys, "cpu")[0, 0]
    visited = blocks.to_dense()[0, 0].bool().repeat_interleave(8, 0).repeat_interleave(8, 1)[:queries, :keys]
    assert needed.any(1).all() and (visited >= needed).all() and not visited.all()


def broken(results):
    raise RuntimeError("no kernel image is available")


FAULTS = {
    "a wrong output": ("flash_forward", lambda results: (results[0] * 1.1, *results[1:])),
    "a wrong key gradient": ("flash_backward", lambda grads: (grads[0], grads[1].roll(1, 0), grads[2])),
    "NaN": ("flash_backward", lambda grads: (grads[0] * torch.nan, *grads[1:])),
    "an error": ("flash_backward", broken),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_gives_way_to_the_next(tmp_path, monkeypatch, capsys, fault):
    pretend.use_kernels(monkeypatch, *ALL[:2])
    monkeypatch.setitem(pretend.faults, *FAULTS[fault])
    assert checked_step(tmp_path, build(), exact.tree(0)) == {"memory-efficient"}
    assert capsys.readouterr().err.count("The flash attention kernel") == 1


def wrong_on_the_last_rank(folder):

    with pytest.MonkeyPatch.context() as monkeypatch:
        pretend.use_flash(monkeypatch)
        if os.environ["RANK"] == "1":
            monkeypatch.setitem(pretend.faults, *FAULTS["a wrong key gradient"])
        return checked_step(folder, build(), records(), parallel__sequence=2)


def test_all_ranks_give_a_kernel_up_together(tmp_path):
    assert on_ranks(2, wrong_on_the_last_rank, tmp_path) == [set(), set()]


@pytest.mark.parametrize(("faster", "right"), [(True, True), (False, True), (True, False)])
def test_cudnn_takes_only_long_segments_and_only_where_it_is_right_and_faster(tmp_path, monkeypatch, faster, right):
    pretend.use_kernels(monkeypatch, "flash", "cudnn")
    for module in (collate, by_segment, choose):
        monkeypatch.setattr(module, "LONG_SEGMENT", 41)
    monkeypatch.setattr(by_segment, "CUDNN_STEP", 16)
    monkeypatch.setattr(choose, "_cudnn_is_faster", lambda *_: faster)
    allowed = {}

    def sdpa(q, *inputs, **keywords):
        allowed[q.shape[2]] = torch.backends.cuda.cudnn_sdp_enabled()
        out = torch.nn.functional.scaled_dot_product_attention(q, *inputs, **keywords)
        return out if right or q.shape[2] != 144 else -out  # the check's segment, padded

    monkeypatch.setattr(by_segment, "scaled_dot_product_attention", sdpa)
    trainer = exact.ready(tmp_path, build(), records())
    allowed.clear()
    assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(build(), records()))
    assert allowed == ({48: True} | dict.fromkeys((30, 3, 17, 8, 23, 12), False) if faster and right else {})
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_the_plain_path_keeps_cudnn_off(tmp_path):
    trainer, allowed = exact.ready(tmp_path, build("bloom"), records()), []
    layer = trainer.model.transformer.h[0]
    layer.register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    trainer.train_step()
    assert allowed == [False]
