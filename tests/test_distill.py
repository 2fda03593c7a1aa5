"""Distillation against each sample alone through both stock models."""

from dataclasses import replace
from pathlib import Path

import exact
import numpy as np
import pytest
import test_grpo
import tiny
import torch
from exact import assert_matches, build, records
from ranks import on_ranks
from transformers import AutoModelForCausalLM

from trainer import Trainer, UserError
from trainer.commands.verify import verify
from trainer.generate.sampler import Answer

TEACHERS = {
    "wider": {"hidden_size": 48, "num_key_value_heads": 1, "vocab_size": 328},  # its vocabulary is padded
    "capped": {"kind": "gemma2", **exact.FAMILIES["gemma2"]},
    "plain": {"kind": "bloom"},
}


def teacher(folder, name):
    return str(folder / name) if (folder / name).exists() else tiny.save(folder / name, **TEACHERS[name])


def reference(model, name, data, reverse=False):
    student, other, divergences = exact.stock(model), exact.stock(AutoModelForCausalLM.from_pretrained(name)), []
    for record in data:
        ours = exact.losses(student, record, lambda logits, _: logits[:, :320].log_softmax(-1))
        theirs = exact.losses(other, record, lambda logits, _: logits[:, :320].log_softmax(-1)).detach()
        first, second = (ours, theirs) if reverse else (theirs, ours)
        divergences.append((first.exp() * (first - second)).sum(-1))
    (loss := torch.cat(divergences).mean()).backward()
    return loss.item(), exact.gradients(student)


def check(folder, cases):
    for name, lora, data, layout in cases:
        model, name = build(lora=lora), teacher(folder, name)
        found = exact.step(folder, model, data, task="distill", distill__teacher=name, **layout)
        assert_matches(found, reference(model, name, data))
    return True


@pytest.mark.parametrize("name", TEACHERS)
def test_any_layout_on_one_rank(tmp_path, name):
    layouts = [{}, {"batch__tokens_per_device": 1}, {"batch__mode": "pad_to_max"}]
    cases = [(name, n == 1, records(), layout) for n, layout in enumerate(layouts)]
    assert check(tmp_path, [*cases, (name, False, exact.tree(0), {})])


def test_any_layout_on_two_ranks(tmp_path):
    teacher(tmp_path, "wider")
    layouts = [{}, {"parallel__sequence": 2}, {"parallel__sharding": "fsdp", "batch__tokens_per_device": 60}]
    cases = [("wider", lora, data, layout) for layout in layouts for lora, data in ((0, records()), (1, exact.tree(1)))]
    assert all(on_ranks(2, check, tmp_path, cases))


def on_policy(folder, layouts):
    name, data = teacher(folder, "wider"), []
    for prompt, answers, _ in test_grpo.groups():
        data.append({"input_ids": prompt + answers[0], "labels": [-100] * len(prompt) + answers[0]})
    for layout in layouts:
        settings = {"task": "distill", "distill__teacher": name, "distill__on_policy": True, "generate__max_tokens": 6}
        trainer = Trainer(exact.recipe(folder, test_grpo.PROMPTS, **settings, **layout), build(), tiny.tokenizer())

        trainer.set_up()
        trainer.sampler = test_grpo.fixed
        assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(build(), name, data, True))
    return True


def test_on_policy_it_is_the_reverse_kl_on_the_students_answers(tmp_path):
    assert on_policy(tmp_path, [{}])
    assert all(on_ranks(2, on_policy, tmp_path, [{"parallel__sequence": 2, "parallel__sharding": "fsdp"}]))


def test_both_heads_go_chunk_by_chunk_and_the_teacher_is_in_the_plan(tmp_path):
    trainer = exact.ready(tmp_path, build(), records(), task="distill", distill__teacher=teacher(tmp_path, "wider"))
    other, rows = trainer.engine.objective.annotator.passes.network.model, []
    trainer.engine.follow(replace(trainer.engine.plan, chunk=5))
    other.lm_head.register_forward_hook(lambda _, __, logits: rows.append((logits.shape[-2], logits.requires_grad)))
    trainer.train_step()
    assert set(rows) == {(5, False)} and len(rows) == 10
    alone = exact.ready(tmp_path, build(), records()).engine.planner.sizes
    assert trainer.engine.planner.sizes.resident - alone.resident == 4 * other.num_parameters()


@pytest.mark.parametrize("own_answers", [False, True])
def test_the_held_out_kl_falls_and_verify_passes(tmp_path, own_answers):
    data = [{"question": f"What is {n}?", "answer": "It is one"} for n in range(12)]
    settings = {"task": "distill", "distill__teacher": teacher(tmp_path, "wider"), "distill__on_policy": own_answers}
    settings |= {"generate__max_tokens": 5, "data__eval_fraction": 0.3, "optim__lr": 1e-2, "train__max_steps": 12}
    recipe = exact.recipe(tmp_path, data, model__name=tiny.save(tmp_path / "student"), **settings)
    assert verify(Trainer(exact.changed(recipe, output_dir=tmp_path / "scratch")))
    Trainer(recipe).train()
    before, after = (line["eval_loss"] for line in exact.logged(tmp_path) if "eval_loss" in line)
    assert after < 0.9 * before and np.isfinite(after)


def test_another_vocabulary_is_refused_before_weights_load(tmp_path):
    student, name = tiny.save(tmp_path / "student"), teacher(tmp_path, "wider")
    Path(student, "model.safetensors").unlink()
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(student)
    with pytest.raises(UserError, match=r"another vocabulary: 1 of the student's tokens, such as '<new>'"):
        Trainer(exact.recipe(tmp_path, records(), task="distill", distill__teacher=name, model__name=student)).train()
    with pytest.raises(UserError, match="needs a teacher"):
        Trainer(exact.recipe(tmp_path, records(), task="distill"))


def test_on_policy_student_vocabulary_may_be_padded_wider(tmp_path):
    name = tiny.save(tmp_path / "teacher", hidden_size=48)
    prompt = tiny.tokenizer()("It is")["input_ids"]
    completions = [[7, 330, 9, 2], [335, 2], [5, 6, 2]]
    settings = {"task": "distill", "distill__teacher": name, "distill__on_policy": True, "generate__max_tokens": 4}
    student = build(vocab_size=336)
    trainer = exact.ready(tmp_path, student, [{"prompt": "It is"}] * 3, **settings)
    trainer.sampler = lambda _: [Answer(np.array(tokens), stopped=True) for tokens in completions]

    # The reference keeps each completion through its first padding id, whose own position has a valid prefix.
    targets = [[7, 1], [1], [5, 6, 2]]
    data = [{"input_ids": prompt + tokens, "labels": [-100] * len(prompt) + tokens} for tokens in targets]
    assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(student, name, data, True))
