import json
import math

import exact
import pytest
import tiny
import torch
from ranks import on_ranks

from trainer import DpoTrainer, Trainer, UserError

QUESTION = "What is the sum of one two three four five six seven eight and nine? "
PAIRS = [
    {
        "prompt": [{"role": "user", "content": QUESTION * (1 + n % 2) + str(n)}],
        "chosen": [{"role": "assistant", "content": f"It is {n} plus one" * (1 + n % 3)}],
        "rejected": [{"role": "assistant", "content": f"Hello {n}"}],
    }
    for n in range(5)
]


def moved(model):
    """A policy that has left its reference."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.1) if parameter.requires_grad else None
    return model


def log_prob(model, pair, answer):
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.encode(pair[answer][0]["content"] + "<|im_end|>")
    return -exact.losses(model, {"input_ids": prompt + ids, "labels": [-100] * len(prompt) + ids}).sum()


def reference(lora):
    start, policy = (
        exact.stock(exact.build(lora=lora)).requires_grad_(False),
        moved(exact.stock(exact.build(lora=lora))),
    )
    gains = [
        [log_prob(policy, pair, side) - log_prob(start, pair, side) for side in ("chosen", "rejected")]
        for pair in PAIRS
    ]
    margins = torch.stack([0.1 * (chosen - rejected) for chosen, rejected in gains])
    loss = torch.log1p(torch.exp(-margins)).mean()
    loss.backward()
    return (loss.item(), exact.gradients(policy)), margins.detach()


def check(folder, layouts):
    for lora, layout in layouts:
        trainer = exact.ready(
            folder, exact.build(lora=lora), PAIRS, task="dpo", output_dir=folder / str(lora), **layout
        )
        moved(trainer.model)
        metrics, (expected, margins) = trainer.train_step(), reference(lora)
        exact.assert_matches((metrics, exact.gradients(trainer.model)), expected, 3e-5)
        assert metrics["margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
        assert metrics["accuracy"] == pytest.approx((margins > 0).float().mean().item())
        assert (metrics["computed_tokens"] < 0.8 * metrics["tokens"]) == ("batch__mode" not in layout)
    return True


def test_gradients_match_a_plain_reference(tmp_path):
    assert check(
        tmp_path, [(False, {}), (True, {"batch__tokens_per_device": 1}), (False, {"batch__mode": "pad_to_longest"})]
    )


def test_on_two_ranks(tmp_path):
    layouts = [(False, {"parallel__sequence": 2}), (True, {}), (True, {"parallel__sharding": "fsdp"})]
    assert all(on_ranks(2, check, tmp_path, layouts))


def test_the_loss_is_trls(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    template = tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>")  # TRL also trains what follows the end of a turn
    config = trl.DPOConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to=[], per_device_eval_batch_size=5)
    data, tokenizer = datasets.Dataset.from_list(PAIRS), tiny.tokenizer(template)
    policy, start = moved(exact.build()), exact.build()
    theirs = trl.DPOTrainer(policy, start, config, train_dataset=data, eval_dataset=data, processing_class=tokenizer)
    ours = Trainer(exact.recipe(tmp_path, PAIRS, task="dpo", output_dir=tmp_path), exact.build(), tokenizer)
    ours.set_up()
    moved(ours.model)
    assert ours.train_step()["loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-5)


def test_the_reference_is_computed_once_and_survives_a_resume(tmp_path, capsys):
    name = tiny.save(tmp_path / "model", attention_dropout=0.3)
    settings = {
        "task": "dpo",
        "model__name": name,
        "optim__lr": 1e-3,
        "optim__schedule": "constant",
        "optim__warmup": 0,
    }
    for steps in (2, 4):
        Trainer(exact.recipe(tmp_path, PAIRS, train__max_steps=steps, **settings)).train()
    assert capsys.readouterr().err.count("under the reference model") == 1
    Trainer(exact.recipe(tmp_path, PAIRS, train__max_steps=4, output_dir=tmp_path / "whole", **settings)).train()
    whole = [json.loads(line)["loss"] for line in (tmp_path / "whole" / "metrics.jsonl").read_text().splitlines()]
    assert [line["loss"] for line in exact.logged(tmp_path)] == whole
    assert whole[0] == pytest.approx(math.log(2), abs=1e-5) and whole[-1] < 0.6


def test_a_sample_loss_of_ones_own(tmp_path):
    class Squared(Trainer):
        def sample_loss(self, log_probs, samples):
            return log_probs.square() / 100

    model, data = exact.build(), exact.tree(4)
    found = exact.step(tmp_path, model, data, Squared, batch__tokens_per_device=90)
    loss = torch.stack([exact.losses(model, record).sum().square() / 100 for record in data]).mean()
    loss.backward()
    exact.assert_matches(found, (loss.item(), exact.gradients(model)))


def test_a_subclass_of_trainer_takes_on_the_recipes_task(tmp_path):
    trainer = exact.Smoothed(exact.recipe(tmp_path, PAIRS, task="dpo"))
    assert type(trainer) is exact.Smoothed and trainer.task.name == "dpo"
    with pytest.raises(UserError, match="set task to dpo"):
        DpoTrainer(exact.recipe(tmp_path, PAIRS))
