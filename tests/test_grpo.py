"""GRPO against a plain reference and against TRL, on answers that are fixed or read back from the step."""

import json
import math
from pathlib import Path

import exact
import numpy as np
import pytest
import test_dpo
import tiny
import torch
from exact import assert_matches, build
from ranks import on_ranks

from trainer import Trainer, UserError
from trainer.generate.sampler import Answer

PROMPTS = [{"question": f"What is the sum of one two three four five six and {n}?", "target": n} for n in range(3)]
SETTINGS = {"task": "grpo", "grpo__answers": 4, "generate__max_tokens": 6, "batch__samples_per_step": 3}


class Rewarded(Trainer):
    """The record with target 0 rewards all answers alike."""

    def score(self, answer, record):
        return {"length": record["target"] * len(answer) / 10, "vowels": record["target"] * answer.count("e")}


def fixed(requests):
    """Answers that depend on the prompt and their number alone. Some begin alike, and some are the same."""
    answers = []
    for request in requests:
        random = np.random.default_rng([request.prompt.sum(), request.seed[-1] % 3])
        tokens = np.r_[7, random.integers(3, tiny.VOCABULARY, random.integers(1, 5)), 2]
        answers.append(Answer(tokens, stopped=True))
    return answers


def with_fixed_answers(folder, model, **settings):
    trainer = Rewarded(exact.recipe(folder, PROMPTS, **SETTINGS | settings), model, tiny.tokenizer())

    trainer.set_up()
    trainer.sampler = fixed
    test_dpo.moved(trainer.model)
    return trainer


def groups():
    """For each record: its prompt, its answers' tokens and their rewards."""
    tokenizer = tiny.tokenizer()
    for record in PROMPTS:
        turns = [{"role": "user", "content": record["question"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        requests = [type("", (), {"prompt": np.array(prompt), "seed": (n,)}) for n in range(4)]
        answers = [answer.tokens.tolist() for answer in fixed(requests)]
        texts = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in answers]
        yield prompt, answers, [sum(Rewarded.score(None, text, record).values()) for text in texts]


def reference(lora, beta, temperature):
    start, policy = exact.stock(build(lora=lora)).requires_grad_(False), test_dpo.moved(exact.stock(build(lora=lora)))
    value, surrogate, tokens = 0, 0, 0
    for prompt, answers, rewards in groups():
        rewards = torch.tensor(rewards)
        for answer, advantage in zip(answers, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            record = {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
            ours, theirs = (
                -exact.losses(model, record, lambda logits, ids: exact.cross_entropy(logits / temperature, ids))
                for model in (policy, start)
            )
            kl = beta * ((theirs - ours).exp() - (theirs - ours) - 1).sum()
            value += kl.item() - advantage.item() * len(answer)
            surrogate += kl - advantage * ours.sum()
            tokens += len(answer)
    (surrogate / tokens).backward()
    return value / tokens, exact.gradients(policy)


def check(folder, cases):
    for lora, beta, temperature, layout in cases:
        trainer = with_fixed_answers(
            folder, build(lora=lora), grpo__beta=beta, generate__temperature=temperature, **layout
        )
        metrics = trainer.train_step()
        assert_matches((metrics, exact.gradients(trainer.model)), reference(lora, beta, temperature), 1e-5)
    return True


def test_any_layout_on_one_rank(tmp_path):
    layouts = [{}, {"batch__tokens_per_device": 1}, {"batch__mode": "pad_to_longest"}, {"batch__mode": "pad_to_max"}]
    assert check(tmp_path, [(n % 2, [0.0, 0.3][n // 2 % 2], 1.0, layout) for n, layout in enumerate(layouts)])
    assert check(tmp_path, [(False, 0.3, 0.7, {"model__activation_checkpointing": True})])


def test_any_layout_on_two_ranks(tmp_path):
    layouts = [{}, {"parallel__sequence": 2}, {"parallel__sharding": "fsdp"}]
    cases = [(lora, beta, 1.0, layout) for layout in layouts for lora, beta in ((False, 0.3), (True, 0.0))]
    assert all(on_ranks(2, check, tmp_path, cases))


@pytest.mark.parametrize("beta", [0.0, 0.3])
def test_the_loss_and_the_gradient_are_trls(tmp_path, beta):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    _, answers, rewards = zip(*groups(), strict=True)

    class Fixed(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [answer for group in answers for answer in group], None, None

    name = tiny.save(tmp_path / "model")
    settings = dict(use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False, shuffle_dataset=False)
    settings |= dict(per_device_train_batch_size=12, num_generations=4, beta=beta, use_bias_correction_kl=False)
    rows = [{"prompt": [{"role": "user", "content": record["question"]}]} for record in PROMPTS]
    theirs = Fixed(
        name,
        lambda **_: [reward for group in rewards for reward in group],
        trl.GRPOConfig(str(tmp_path / "trl"), **settings),
        train_dataset=datasets.Dataset.from_list(rows),
    )
    test_dpo.moved(theirs.model).train()
    theirs.current_gradient_accumulation_steps = 1
    loss = theirs.compute_loss(theirs.model, theirs._prepare_inputs([row for row in rows for _ in range(4)]))
    loss.backward()
    ours = with_fixed_answers(tmp_path, build(), grpo__beta=beta)
    assert_matches((ours.train_step(), exact.gradients(ours.model)), (loss.item(), exact.gradients(theirs.model)))


def test_a_prompt_is_read_once_and_a_group_without_signal_not_at_all(tmp_path):
    metrics = with_fixed_answers(tmp_path, build()).train_step()
    _, *taught = groups()
    assert metrics["tokens"] == sum(len(prompt) + len(answer) for prompt, group, _ in taught for answer in group)
    assert metrics["computed_tokens"] <= sum(len(prompt) + sum(map(len, group)) for prompt, group, _ in taught)
    assert metrics["no_signal"] == pytest.approx(1 / 3) and metrics["cut_off"] == 0
    assert metrics["answer_length"] == pytest.approx(np.mean([len(a) for _, group, _ in groups() for a in group]))
    assert metrics["reward"] == pytest.approx(np.mean([rewards for *_, rewards in groups()]))
    assert metrics["reward"] == pytest.approx(metrics["reward/length"] + metrics["reward/vowels"])


def trained(folder, name, steps=4, kind=Rewarded, **settings):
    settings = {"optim__lr": 1e-2, "optim__schedule": "constant", "optim__warmup": 0, **SETTINGS, **settings}
    recipe = exact.recipe(folder, PROMPTS, output_dir=folder / name, train__max_steps=steps, **settings)
    kind(exact.changed(recipe, model__name=str(folder / "model"))).train()
    lines = map(json.loads, Path(recipe.output_dir, "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if "reward" in line for key in ("reward", "entropy", "grad_norm")]


def test_sampled_runs_do_not_depend_on_a_break_or_the_layout(tmp_path):
    tiny.save(tmp_path / "model")
    unbroken = trained(tmp_path, "unbroken", grpo__beta=0.1)
    trained(tmp_path, "broken", 2, grpo__beta=0.1)
    assert trained(tmp_path, "broken", grpo__beta=0.1) == unbroken and len(set(unbroken)) == 12
    assert on_ranks(2, on_shards, tmp_path) == [pytest.approx(unbroken, rel=1e-3)] * 2
    assert "Sampled answers" in (tmp_path / "unbroken" / "report.html").read_text()


def on_shards(folder):
    return trained(folder, "sharded", grpo__beta=0.1, parallel__sharding="fsdp", parallel__sequence=2)


def test_the_reward_rises(tmp_path):
    class Vowels(Trainer):
        def score(self, answer, record):
            return answer.count("e")

    tiny.save(tmp_path / "model")
    rewards = trained(tmp_path, "run", 20, Vowels, grpo__answers=8)[::3]
    assert np.mean(rewards[-3:]) > 3 * np.mean(rewards[:3])


def test_rewards_that_never_differ(tmp_path, capsys):
    class Flat(Trainer):
        def score(self, answer, record):
            return 0.5

    tiny.save(tmp_path / "model")
    assert trained(tmp_path, "run", 3, Flat)[2::3] == [0, 0, 0]
    assert capsys.readouterr().err.count("learns nothing") == 1


def failing(folder, reward):
    class Failing(Trainer):
        def score(self, answer, record):
            return {"nan": lambda: math.nan, "error": lambda: 1 / 0}[reward]() if record["target"] == 1 else 0

    with pytest.raises((UserError, ZeroDivisionError)) as caught:
        exact.step(folder, build(), PROMPTS, Failing, **SETTINGS)
    return ".jsonl:2" in " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


@pytest.mark.parametrize("reward", ["nan", "error"])
def test_a_bad_reward_names_its_record(tmp_path, reward):
    assert failing(tmp_path, reward) and all(on_ranks(2, failing, tmp_path, reward))


@pytest.mark.parametrize(
    ("settings", "message"), [({}, "needs a reward"), ({"generate__temperature": 0}, "answers that differ")]
)
def test_settings_that_cannot_work_are_refused_before_weights_load(tmp_path, settings, message):
    (Path(tiny.save(tmp_path / "model")) / "model.safetensors").unlink()
    with pytest.raises(UserError, match=message):
        Trainer(exact.recipe(tmp_path, PROMPTS, model__name=str(tmp_path / "model"), **SETTINGS | settings)).train()
