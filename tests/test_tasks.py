"""Tasks of one's own, hooks under any task, extras, weights and frozen parameters."""

import ast
import re
import runpy
from pathlib import Path

import exact
import numpy as np
import pytest
import test_classify
import test_dpo
import tiny
import torch
from exact import assert_matches, build, records, reference
from ranks import on_ranks

from trainer import Collator, Sample, Trainer, UserError

ROOT = Path(__file__).parent.parent


def test_only_tasks_know_which_task_is_running():
    for path in (ROOT / "trainer").rglob("*.py"):
        comparisons = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Compare)]
        asking = [text for text in map(ast.unparse, comparisons) if re.search(r"'(sft|dpo|classify)'", text)]
        assert path.parent.name == "tasks" or not asking, path


def test_kto_matches_its_formula(tmp_path):
    source = ROOT / "recipes" / "kto.py"
    assert len(source.read_text().splitlines()) < 60
    sides = [(pair, side) for pair in test_dpo.PAIRS for side in ("chosen", "rejected")][:7]
    data = [{"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"} for pair, side in sides]
    kind = runpy.run_path(str(source))["KtoTrainer"]
    trainer = exact.ready(tmp_path, build(), data, kind, task="kto", batch__tokens_per_device=90)
    test_dpo.moved(trainer.model)

    start, policy, losses = exact.stock(build()).requires_grad_(False), test_dpo.moved(exact.stock(build())), []
    for pair, side in sides:
        reward = 0.1 * (test_dpo.log_prob(policy, pair, side) - test_dpo.log_prob(start, pair, side))
        losses.append(1 - torch.sigmoid(reward if side == "chosen" else -reward))
    (loss := torch.stack(losses).mean()).backward()
    assert_matches((trainer.train_step(), exact.gradients(trainer.model)), (loss.item(), exact.gradients(policy)), 3e-5)


def test_an_unknown_task(tmp_path):
    with pytest.raises(UserError, match="choose from sft, dpo"):
        Trainer(exact.recipe(tmp_path, records(), task="kto"))


def test_hooks_need_no_super_under_dpo(tmp_path):
    class Own(Trainer):
        def build_model(self):
            return build(attention_dropout=0.5)

        def on_train_start(self, steps):
            self.seen = steps, self.accelerator.device.type, self.accelerator.is_main_process

    name = tiny.save(tmp_path / "model")
    trainer = Own(exact.recipe(tmp_path, test_dpo.PAIRS, task="dpo", model__name=name))
    assert trainer.train()["loss"] == pytest.approx(np.log(2), abs=1e-5)  # dropout would move it
    assert trainer.seen == (range(1, 2), "cpu", True)


class Advantaged(Trainer):
    def render(self, record):
        return record

    def token_loss(self, logits, targets, advantage, scale):
        return scale * advantage * super().token_loss(logits, targets)


def with_extras(data, seed=0):
    """Samples that share a prefix often differ in its extras."""
    random = np.random.default_rng(seed)
    advantages = [random.choice([0.5, 2.0], len(record["input_ids"])).tolist() for record in data]
    return [
        record | {"advantage": own, "scale": 1 + n % 2}
        for n, (record, own) in enumerate(zip(data, advantages, strict=True))
    ]


def extras_match(folder, layouts):
    for data in (with_extras(records()), with_extras(exact.tree(1))):
        model, each = exact.stock(build()), []
        for record in data:
            trained = [
                a for a, label in zip(record["advantage"][1:], record["labels"][1:], strict=True) if label != -100
            ]
            each.append(record["scale"] * torch.tensor(trained) * exact.losses(model, record))
        (loss := torch.cat(each).mean()).backward()
        for layout in layouts:
            assert_matches(
                exact.step(folder, build(), data, Advantaged, **layout), (loss.item(), exact.gradients(model))
            )
    return True


def test_a_loss_reads_extras_in_any_layout(tmp_path):
    assert extras_match(tmp_path, [{}, {"batch__tokens_per_device": 1}, {"batch__mode": "pad_to_longest"}])
    assert all(on_ranks(2, extras_match, tmp_path, [{"parallel__sequence": 2}]))


def test_a_missing_extra_names_its_record(tmp_path):
    data = with_extras(records())
    del data[2]["scale"]
    with pytest.raises(UserError, match=r"jsonl:3: the loss reads scale"):
        exact.step(tmp_path, build(), data, Advantaged)


def test_the_collator_lays_extras_out_like_tokens():
    batch = Collator("pad_to_longest")([Sample([5, 6, 7], [5, 6, 7], {"kind": [1, 2, 3]}), {"input_ids": [8, 9]}])
    assert batch.extras["kind"].tolist() == [[1, 2, 3], [0, 0, 0]]


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (records(), {}),
        (records(), {"train__loss_average": "sample"}),
        (test_dpo.PAIRS, {"task": "dpo"}),
        (test_classify.ROWS, {"task": "classify"}),
    ],
    ids=["token", "sample", "dpo", "classify"],
)
def test_a_weight_of_three_equals_three_copies(tmp_path, data, settings):
    results = []
    for name, rows in {"weighted": [data[0] | {"weight": 3}, *data[1:]], "copied": [data[0]] * 2 + data}.items():
        (folder := tmp_path / name).mkdir()
        recipe = exact.recipe(folder, rows, batch__tokens_per_device=70, **settings)
        classifies = settings.get("task") == "classify"
        ready = (test_classify.build("bert"), test_classify.tokenizer()) if classifies else (build(), tiny.tokenizer())
        trainer = Trainer(exact.changed(recipe, data__eval_path=recipe.data.path), *ready)
        trainer.set_up()
        test_dpo.moved(trainer.model)
        results.append((trainer.train_step(), exact.gradients(trainer.model), trainer.evaluate()))
    (metrics, grads, scores), (wanted, wanted_grads, wanted_scores) = results
    assert_matches((metrics, grads), (wanted["loss"], wanted_grads), 3e-5)
    assert scores == pytest.approx(wanted_scores, rel=1e-4)


def test_frozen_parameters_do_not_train(tmp_path):
    model = build(num_hidden_layers=11)
    trainer = exact.ready(tmp_path, model, records(), model__freeze=("embed_tokens", "layers.1", "layers.*.mlp.up*"))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not re.search(r"embed_tokens|layers\.1\.|up_proj", name))
    found, expected = (trainer.train_step(), exact.gradients(trainer.model)), reference(model, records())
    assert found[1].keys() == expected[1].keys()
    assert_matches(found, expected)
    with pytest.raises(UserError, match="'embeddings', which matches no parameter"):
        exact.ready(tmp_path, build(), records(), model__freeze="embeddings")


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_with_its_own_code(tmp_path, fails):
    def code(model):
        own = [(sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
        return own, model.config._attn_implementation

    model = build(lora=True)
    model(torch.tensor([[1]]))
    before = code(model)
    trainer = Trainer(exact.recipe(tmp_path, records(), model__activation_checkpointing=True), model, tiny.tokenizer())
    trainer.on_step_end = lambda _: 1 / (not fails)
    with pytest.raises(ZeroDivisionError) if fails else torch.enable_grad():
        trainer.train()
    after = code(model)
    assert after[1] == before[1]
    for (names, *hooks), (old_names, *old_hooks) in zip(after[0], before[0], strict=True):
        assert set(names) - {"packtune_run"} == set(old_names) and hooks == old_hooks
