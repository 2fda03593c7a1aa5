"""A run that is broken off and continued, against the same run unbroken."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from ranks import on_ranks
from runs import (
    assert_same_run,
    changed,
    chats,
    checkpoints,
    crash,
    curve,
    elsewhere,
    make_recipe,
    steps_trained,
    train,
    weights,
)
from safetensors.torch import load_file

from trainer import LoraConfig, Trainer, UserError
from trainer.checkpoint import format as on_disk

SETTINGS = {
    "full": {},
    "lora": {"model__lora": LoraConfig(rank=2, dropout=0.1)},
    "bf16": {"model__precision": "bf16"},
    "fp16": {"model__precision": "fp16"},
    "8 bits": {"optim__bits": 8},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_stopped_in_the_second_epoch_ends_bit_for_bit(tmp_path, name):
    model = tiny.save(tmp_path / "model", attention_dropout=0.1)
    recipe = make_recipe(tmp_path, model, data__eval_path=chats(tmp_path / "eval.jsonl", 3, 20), **SETTINGS[name])
    unbroken = train(elsewhere(recipe))
    crash(recipe, 6)
    assert [step for step, _ in curve(recipe)] == [1, 2, 3, 4, 5]
    resumed = train(recipe)
    assert_same_run(recipe, unbroken.recipe)
    assert curve(recipe, "eval_loss") == curve(unbroken.recipe, "eval_loss")
    assert resumed.update.loss_scale == unbroken.update.loss_scale
    assert checkpoints(recipe) == ["step-00000004", "step-00000006"]


def test_a_lora_checkpoint_holds_the_adapter_alone(tmp_path):
    recipe = train(make_recipe(tmp_path, **SETTINGS["lora"])).recipe
    (path,) = Path(recipe.output_dir).glob("checkpoints/step-00000006/*.safetensors")
    assert all("lora_" in key for key in load_file(path))


def test_a_checkpoint_moves_between_precisions(tmp_path):
    model = tmp_path / "model"
    tiny.model().bfloat16().save_pretrained(model)
    tiny.tokenizer().save_pretrained(model)
    recipe = make_recipe(tmp_path, str(model), model__precision="bf16", optim__lr=1e-5, checkpoint__keep=9)
    unbroken = train(elsewhere(recipe))
    assert unbroken.update.splits

    def norm_change(run):
        (path,) = Path(run.output_dir).glob("checkpoints/step-00000006/*.safetensors")
        return load_file(path)["weights/model.norm.weight"] - 1

    crash(recipe, 5)
    train(recipe)
    assert torch.equal(norm_change(recipe), norm_change(unbroken.recipe))

    moved = elsewhere(recipe, "moved")
    crash(moved, 3)
    crash(changed(moved, model__precision="fp32"), 5)
    train(moved)
    # These changes are far below bf16's resolution at 1, so they only survive in the low halves.
    assert 1e-5 < norm_change(moved).abs().max() < 1e-4
    assert (norm_change(moved) - norm_change(unbroken.recipe)).norm() < 0.1 * norm_change(moved).norm()


class Counting(torch.optim.SGD):
    """Keeps nested state, and a running value among its settings."""

    def step(self):
        super().step()
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            for parameter in group["params"]:
                past = self.state[parameter].setdefault("past", [(0.5, torch.zeros(()))])
                parameter.data -= 1e-3 * past[0][0] * past[0][1] / group["calls"]
                past[0] = (past[0][0] + 1, parameter.detach().mean())


class Own(Trainer):
    def build_model(self):
        model = super().build_model()
        model.model.norm.register_buffer("seen", torch.zeros(()))
        model.model.norm.gain = torch.nn.Parameter(torch.ones(()))
        model.model.embed_tokens.requires_grad_(False)

        def scaled(norm, _, states):
            norm.seen += norm.training
            return states * norm.gain + 1e-2 * norm.seen.item()

        model.model.norm.register_forward_hook(scaled)
        return model

    def build_optimizer(self):
        self.temperature = torch.nn.Parameter(torch.ones(1))
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return Counting([*trained, self.temperature], lr=0.1, momentum=0.9)

    def train_step(self):
        self.temperature.grad = self.temperature.detach().clone()
        return super().train_step()

    def token_loss(self, logits, targets):
        return super().token_loss(logits * self.temperature.detach(), targets)


def test_a_subclass_keeps_its_optimizer_buffers_and_parameters(tmp_path):
    recipe = make_recipe(tmp_path)
    unbroken = train(elsewhere(recipe), Own)
    crash(recipe, 5, Own)
    with pytest.raises(UserError, match="trains another model"):
        train(recipe)
    assert train(recipe, Own).temperature == unbroken.temperature != 1
    assert_same_run(recipe, unbroken.recipe)
    assert weights(recipe)["model.norm.seen"] > 0 and weights(recipe)["model.norm.gain"] != 1


def _legs(legs):
    return [crash(recipe, step) if step else steps_trained(recipe) for recipe, step in legs]


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=3)])
def test_other_ranks_and_layouts_continue_it(tmp_path, lora):
    # An odd vocabulary makes the shards uneven.
    model = tiny.save(tmp_path / "model", vocab_size=321, tie_word_embeddings=True)
    recipe = make_recipe(tmp_path, model, checkpoint__every=1, model__lora=lora, optim__lr=1e-3)
    unbroken = train(elsewhere(recipe)).recipe
    sharded = changed(recipe, parallel__sharding="fsdp")
    crash(recipe, 2)
    on_ranks(2, _legs, [(sharded, 3), (changed(recipe, parallel__sequence=2), 4), (sharded, 5)])
    if not lora:
        on_ranks(3, _legs, [(changed(sharded, batch__mode="pad_to_longest"), 6)])
    assert steps_trained(changed(recipe, batch__mode="pad_to_max", batch__tokens_per_device=64))[0] == (
        5 if lora else 6
    )
    assert_same_run(recipe, unbroken, 2e-5)


class WithNAdam(Trainer):
    def build_optimizer(self):
        return torch.optim.NAdam(self.model.parameters(), lr=1e-2)


def _broken_and_unbroken(recipe):
    train(elsewhere(recipe), WithNAdam)
    crash(recipe, 5, WithNAdam)
    return steps_trained(recipe, WithNAdam)


def test_sharded_ranks_resume_bit_for_bit(tmp_path):
    recipe = make_recipe(tmp_path, parallel__sharding="fsdp")
    assert on_ranks(2, _broken_and_unbroken, recipe) == [[5, 6]] * 2
    assert_same_run(recipe, elsewhere(recipe))


def _signalled(recipe, number, rank):
    run, before = Trainer(recipe), signal.getsignal(number)
    run.on_step_end = lambda metrics: metrics["step"] == 3 and run.mesh.rank == rank and os.kill(os.getpid(), number)
    with pytest.raises(SystemExit) as ended:
        run.train()
    assert signal.getsignal(number) == before
    return ended.value.code, checkpoints(recipe)


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_to_any_rank_ends_the_step_and_saves(tmp_path, capfd, number, ranks):
    recipe = make_recipe(tmp_path, checkpoint__every=None)
    ends = on_ranks(ranks, _signalled, recipe, number, 1) if ranks > 1 else [_signalled(recipe, number, 0)]
    assert ends == [(128 + number, ["step-00000003"])] * ranks
    assert ranks > 1 or "same command again" in capfd.readouterr().err
    assert steps_trained(recipe) == [4, 5, 6]


def test_the_clock_saves_too(tmp_path):
    recipe = make_recipe(tmp_path, checkpoint__every=None, checkpoint__every_minutes=1e-9, checkpoint__keep=1)
    crash(recipe, 4)
    assert checkpoints(recipe) == ["step-00000003"]


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": lambda folder: flip(next(folder.glob("*.safetensors"))),
    "a lost file": lambda folder: next(folder.glob("*.safetensors")).unlink(),
    "cut state": lambda folder: os.truncate(folder / "state.json", 10),
    "cut sums": lambda folder: os.truncate(folder / "SHA256SUMS", 100),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over(tmp_path, capfd, name):
    recipe = make_recipe(tmp_path)
    crash(recipe, 6)
    DAMAGE[name](Path(recipe.output_dir, "checkpoints/step-00000004"))
    with open(Path(recipe.output_dir, "metrics.jsonl"), "a") as file:
        file.write('{"step": 6, "lo')
    assert steps_trained(recipe) == [3, 4, 5, 6]
    assert "step-00000004, which is damaged" in capfd.readouterr().err
    assert_same_run(recipe, train(elsewhere(recipe)).recipe)


def _with_a_full_disk(recipe, rank):
    """After the first checkpoint, no file of this rank may grow past 20 kB."""
    import resource

    run, limits = Trainer(recipe), resource.getrlimit(resource.RLIMIT_FSIZE)
    write = on_disk.save_file

    def limited(tensors, path):
        if run.mesh.rank == rank and "step-00000002" not in str(path):
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            write(tensors, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError) as error:
        patch.setattr(on_disk, "save_file", limited)
        run.train()
    return str(error.value)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_is_one_error_and_spares_the_earlier_checkpoint(tmp_path, ranks):
    recipe = make_recipe(tmp_path, checkpoint__keep=1)
    for message in on_ranks(ranks, _with_a_full_disk, recipe, ranks - 1):
        assert "step-00000004 was not written" in message and "disk space" in message
    assert checkpoints(recipe) == ["step-00000002"]
    assert steps_trained(recipe) == [3, 4, 5, 6]


def test_a_large_checkpoint_is_several_files_and_needs_no_spare_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(on_disk, "FILE_BYTES", 100_000)
    monkeypatch.setattr("trainer.checkpoint.saver.spare_memory", lambda: 0)
    recipe = make_recipe(tmp_path)
    crash(recipe, 5)
    assert len([*Path(recipe.output_dir).glob("checkpoints/step-00000004/*.safetensors")]) > 3
    assert steps_trained(recipe) == [5, 6]
    assert_same_run(recipe, train(elsewhere(recipe)).recipe)


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    recipe = make_recipe(tmp_path)
    crash(recipe, 3)
    state, sums = (Path(recipe.output_dir, "checkpoints/step-00000002", name) for name in ("state.json", "SHA256SUMS"))
    old = hashlib.sha256(state.read_bytes()).hexdigest()
    state.write_text(json.dumps({"format": 2}))
    sums.write_text(sums.read_text().replace(old, hashlib.sha256(state.read_bytes()).hexdigest()))
    with pytest.raises(UserError, match=r"format 2.*Upgrade"):
        train(recipe)
    assert checkpoints(recipe) == ["step-00000002"]


def test_killed_at_random_moments():
    script = Path(__file__).parents[2] / "benchmarks" / "kill.py"
    done = subprocess.run([sys.executable, script, "--kills", "2"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("2 of 2 ended") == 2
