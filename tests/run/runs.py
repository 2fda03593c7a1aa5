"""Short runs of a tiny model, and ways to break them off and to read what they wrote."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

import trainer
from trainer import LoraConfig, Recipe, Trainer, main
from trainer.run.run import Run

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
IDS = torch.arange(3, 23)[None]
LORA = LoraConfig(rank=2)


def chats(path, count, first=0):
    with open(path, "w") as file:
        for n in range(first, first + count):
            question = f"What is {WORDS[n % 9]} plus {WORDS[n // 9 % 9]}"
            answer = "It is " + " ".join(WORDS[n % 5 : n % 5 + 1 + n % 3])
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": turns}), file=file)
    return str(path)


def changed(recipe, **settings):
    """`batch__mode=...` stands for `batch.mode`."""
    for name, value in settings.items():
        section, _, field = name.partition("__")
        recipe = replace(recipe, **{section: replace(getattr(recipe, section), **{field: value}) if field else value})
    return recipe


def make_recipe(folder, model=None, **settings):
    """Two epochs of three steps, the last of which is short."""
    recipe = Recipe(
        output_dir=str(folder / "run"),
        model=trainer.ModelConfig(name=model or tiny.save(folder / "model")),
        data=trainer.DataConfig(path=chats(folder / "train.jsonl", 11)),
        batch=trainer.BatchConfig(samples_per_step=4),
        optim=trainer.OptimConfig(lr=1e-2),
        train=trainer.TrainConfig(epochs=2),
        checkpoint=trainer.CheckpointConfig(every=2),
        log=trainer.LogConfig(examples=0),
    )
    return changed(recipe, **settings)


def elsewhere(recipe, name="unbroken"):
    return replace(recipe, output_dir=str(Path(recipe.output_dir).with_name(name)))


class Crash(Exception):
    pass


def train(recipe, kind=Trainer, **ready):
    run = kind(recipe, **ready)
    run.train()
    return run


def crash(recipe, step, kind=Trainer, **ready):
    """Ends the run after `step` as SIGKILL would: the step is not logged, and nothing more is saved."""
    run = kind(recipe, **ready)

    def fail(metrics):
        if metrics["step"] == step:
            raise Crash

    run.on_step_end = fail
    log_step = Run.log_step
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Run, "log_step", lambda self, metrics: metrics["step"] == step or log_step(self, metrics))
        patch.setattr(Run, "_save_after_error", lambda self: None)
        run.train()


def steps_trained(recipe, kind=Trainer, **ready):
    run, seen = kind(recipe, **ready), []
    run.on_step_end = lambda metrics: seen.append(metrics["step"])
    run.train()
    return seen


def lines(recipe, key="loss"):
    found = map(json.loads, Path(recipe.output_dir, "metrics.jsonl").read_text().splitlines())
    return [line for line in found if key in line]


def curve(recipe, key="loss"):
    return [(line["step"], line[key]) for line in lines(recipe, key)]


def checkpoints(recipe):
    return sorted(path.name for path in Path(recipe.output_dir, "checkpoints").iterdir())


def weights(recipe):
    (path,) = Path(recipe.output_dir, "final").glob("*.safetensors")
    return load_file(path)


def assert_same_run(recipe, unbroken, tolerance=0.0):
    torch.testing.assert_close(weights(recipe), weights(unbroken), rtol=0, atol=tolerance)
    assert curve(recipe, "tokens") == curve(unbroken, "tokens")
    torch.testing.assert_close(curve(recipe), curve(unbroken), rtol=0, atol=tolerance)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def logits(model, ids=IDS):
    with torch.no_grad():
        return model.eval()(input_ids=ids).logits


def assert_same(model, expected, ids=IDS, tolerance=2e-5):
    torch.testing.assert_close(logits(model, ids), logits(expected, ids), rtol=0, atol=tolerance)


def export(recipe, *flags):
    main(arguments=["export", "--output_dir", recipe.output_dir, *map(str, flags)])
    return Path(recipe.output_dir, "export")


def export_refusal(capfd, recipe, *flags):
    capfd.readouterr()
    with pytest.raises(SystemExit):
        export(recipe, *flags)
    return capfd.readouterr().err


def pairs(path, count=8):
    rows = [{"prompt": f"What is {n}", "chosen": " It is one", "rejected": f" two {n}"} for n in range(count)]
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def bf16_source(folder, **changes):
    tiny.model(**changes).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
