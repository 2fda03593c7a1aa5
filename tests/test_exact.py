"""Layout never changes the mathematics, on one rank."""

from dataclasses import replace

import exact
import pytest
import torch
from exact import assert_matches, build, records, reference, step

from trainer import Collator, SequenceParallel, Trainer, UserError
from trainer.engine import loss
from trainer.engine.memory import Plan
from trainer.model import linear_kernels as products
from trainer.model.attention import by_segment as attention
from trainer.model.embedding import add_rows_in_place
from trainer.model.patches import Patches

PLAIN = {"bloom", "falcon", "jamba", "phimoe"}


@pytest.mark.parametrize("tokens", ["auto", 1, 64])
@pytest.mark.parametrize("mode", ["pack", "pad_to_max", "pad_to_longest"])
@pytest.mark.parametrize("lora", [False, True])
def test_modes_and_micro_batches(tmp_path, mode, tokens, lora):
    model, data = build(lora=lora), records()
    found = step(tmp_path, model, data, batch__mode=mode, batch__tokens_per_device=tokens, batch__max_length=48)
    assert_matches(found, reference(model, data))
    assert found[0]["tokens"] == 134
    assert mode != "pad_to_max" or found[0]["computed_tokens"] == 7 * 48
    assert mode != "pack" or found[0]["computed_tokens"] == 134


@pytest.mark.parametrize("kind", exact.FAMILIES)
def test_families(tmp_path, kind, capsys, monkeypatch):
    monkeypatch.setattr(loss, "CACHED_LOGITS", 7 * 320)
    model, data = build(kind), records()
    trainer = exact.ready(tmp_path, model, data)
    if kind == "phimoe":  # its router samples experts while training
        trainer.model.model.eval()
    assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(model, data))
    assert trainer.engine.network.packed == (kind not in PLAIN)
    assert ("plain path" in capsys.readouterr().err) == (kind in PLAIN)


def test_rotary_frequencies_that_depend_on_length(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "rope_theta": 100.0}
    model = build("phi3", rope_parameters=rope, original_max_position_embeddings=24)
    assert_matches(step(tmp_path, model, records()), reference(model, records()))


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss"])
def test_segments_longer_than_a_block(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 5)
    model, data = build(kind), exact.tree(0)
    assert_matches(step(tmp_path, model, data), reference(model, data))


def test_balance_loss_is_the_models_own(tmp_path):
    model, data = build("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), records([21])
    found = step(tmp_path, model, data, batch__pad_to_multiple_of=32)
    own = model(**{name: torch.tensor([values]) for name, values in data[0].items()}).loss
    own.backward()
    assert_matches(found, (own.item(), exact.gradients(model)))
    assert step(tmp_path, model, data, model__balance_loss=0)[0]["loss"] < own.item() - 0.4


def test_a_subclass_loss_in_small_chunks(tmp_path):
    model, data = build(tie_word_embeddings=True), records()
    trainer = exact.ready(tmp_path, model, data, exact.Smoothed, batch__tokens_per_device=64)
    trainer.engine.follow(replace(trainer.engine.plan, chunk=5))
    seen = []
    trainer.model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.shape[-2]))
    assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(model, data, exact.smoothed))
    assert max(seen) <= 5
    assert sum(seen) == sum(label != -100 for record in data for label in record["labels"])


def test_a_scalar_loss_is_refused(tmp_path):
    class Mean(Trainer):
        def token_loss(self, logits, targets):
            return torch.nn.functional.cross_entropy(logits, targets)

    with pytest.raises(UserError, match='reduction="none"'):
        step(tmp_path, build(), records(), Mean)


def test_averaging_by_sample(tmp_path):
    model, data = build(), records()
    found = step(tmp_path, model, data, train__loss_average="sample", batch__tokens_per_device=50)
    assert_matches(found, reference(model, data, average="sample"))


def test_ten_and_a_hundred_targets_in_two_micro_batches(tmp_path):
    model, data = build(), [{**r, "labels": r["input_ids"]} for r in records([11, 101])]
    assert_matches(step(tmp_path, model, data, batch__tokens_per_device=101), reference(model, data))


def test_an_epochs_short_last_step(tmp_path):
    model, data = build(), records()
    trainer = exact.ready(tmp_path, model, data, batch__samples_per_step=5)
    first, last = trainer.order.indices(1), trainer.order.indices(2)
    trainer.train_step()
    assert sorted(first + last) == list(range(7))
    assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(model, [data[n] for n in last]))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("plan", [Plan(64, 1), Plan(64, 2), Plan(64, 2, True), Plan(64, 2, True, True)], ids=str)
def test_recomputation(tmp_path, plan, lora):
    model, data = build(lora=lora), records()
    trainer = exact.ready(tmp_path, model, data)
    trainer.engine.follow(plan)
    found = trainer.train_step(), exact.gradients(trainer.model)
    assert_matches(found, reference(model, data))
    assert all(grad.norm() > 0 for grad in found[1].values())


@pytest.mark.parametrize("lora", [False, True])
def test_onednn_products(tmp_path, monkeypatch, lora):
    monkeypatch.setattr(products, "prefers_onednn", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(products, "SMALLEST_PRODUCT", 1)
    monkeypatch.setattr(products, "TILE", 14)
    monkeypatch.setattr(loss, "CACHED_LOGITS", 7 * 320)
    model, data = build("qwen2", lora), records()
    assert_matches(step(tmp_path, model, data), reference(model, data))


@pytest.mark.parametrize("seed", range(12))
def test_shared_prefixes_over_random_trees(tmp_path, seed):
    model, data = build(["llama", "mistral", "gpt2"][seed % 3], lora=seed % 2), exact.tree(seed)
    found = step(tmp_path, model, data, batch__tokens_per_device=["auto", 100][seed % 4 // 2])
    assert_matches(found, reference(model, data))
    assert found[0]["computed_tokens"] < 0.8 * found[0]["tokens"]


@pytest.mark.parametrize(
    ("changes", "settings"), [({"attention_dropout": 0.1}, {}), ({}, {"batch__share_prefixes": False})]
)
def test_sharing_is_off_under_dropout_or_on_request(tmp_path, changes, settings):
    metrics, _ = step(tmp_path, build(**changes), exact.tree(0), **settings)
    assert metrics["computed_tokens"] == metrics["tokens"]


@pytest.mark.parametrize("training", [True, False])
def test_a_sample_does_not_move_when_its_neighbour_changes(training):
    model = build().train(training)
    network = SequenceParallel(model).passes.network
    (a, b), other = records([9, 14]), records([9], seed=1)[0]
    rows = [network.logits(network.hidden(Collator()([first, b]))[0])[9:] for first in (a, other)]
    assert torch.equal(*rows)
    assert 8 not in Collator()([a, b]).targets.positions
    torch.testing.assert_close(rows[0], model(torch.tensor([b["input_ids"]])).logits[0])


def test_the_model_still_generates_between_steps(tmp_path):
    model = build()
    trainer = exact.ready(tmp_path, model, records())
    trainer.train_step()
    inputs = {"input_ids": torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]]), "max_new_tokens": 4, "pad_token_id": 0}
    inputs["attention_mask"] = (inputs["input_ids"] > 0).long()
    assert torch.equal(trainer.model.generate(**inputs), model.generate(**inputs))


@pytest.mark.parametrize("tied", [False, True])
def test_an_embeddings_rows_are_added_in_place(tied):
    model = build(tie_word_embeddings=tied, pad_token_id=records()[0]["input_ids"][0])
    expected = reference(model, records())
    parallel = SequenceParallel(model)
    sparse = []
    model.get_input_embeddings().weight.register_hook(lambda grad: sparse.append(grad.is_sparse))
    with Patches() as patches:
        add_rows_in_place(model, patches)
        for _ in range(2):
            model.zero_grad(set_to_none=False)
            loss = parallel.backward(Collator()(records()))
            assert_matches(({"loss": loss.item()}, exact.gradients(model)), expected)
    assert sparse[-1]
