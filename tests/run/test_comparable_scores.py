"""What a run's scores and final model depend on: hooks, teacher, base, early stopping, gradient and schedule."""

import json
import math
import re
import shutil
from hashlib import sha256
from itertools import pairwise
from pathlib import Path

import peft
import pytest
import tiny
import torch
from runs import changed, chats, checkpoints, crash, curve, export, make_recipe, pairs, steps_trained, train, weights
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from trainer import OptimConfig, Sample, Trainer, UserError
from trainer.optim.update import rate
from trainer.run.hook_code import compute_hook_fingerprint, find_user_hooks
from trainer.tasks import Task

pytestmark = pytest.mark.usefixtures("without_plots")


def make_evaluated_recipe(tmp_path, **settings):
    return make_recipe(tmp_path, data__eval_path=chats(tmp_path / "eval.jsonl", 1, 20), **settings)


def read_record(recipe):
    return json.loads(Path(recipe.output_dir, "run.json").read_text())["record"]


def compute_reference_loss(model_directory, trainer):
    """Of the only evaluation sample, by transformers alone."""
    ((sample,),) = trainer.data.evals.values()
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    return model(
        torch.tensor(sample.input_ids)[None].long(), labels=torch.tensor(sample.labels)[None].long()
    ).loss.item()


def define_scaled_trainer(scale):
    class ScaledLoss(Trainer):
        def token_loss(self, logits, targets):
            return torch.as_tensor(scale) * super().token_loss(logits, targets)

    return ScaledLoss


@pytest.mark.parametrize("to_scale", [float, torch.tensor], ids=["fingerprinted", "not fingerprinted"])
def test_edited_loss_hook_rescores_baseline_and_restarts_best(tmp_path, to_scale):
    recipe = make_evaluated_recipe(tmp_path, train__max_steps=1)
    train(recipe, define_scaled_trainer(to_scale(1.0)))
    extended = train(changed(recipe, train__max_steps=2), define_scaled_trainer(to_scale(3.0)))
    record = read_record(recipe)
    expected = 3 * compute_reference_loss(recipe.model.name, extended)
    assert record["before"]["metrics"]["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert [step for step, _ in record["evals"]] == [2]


def store_as_unversioned_scores(output_directory, score):
    """Rewrites the checkpoints as if a scorer without a version had given `score` to every evaluation."""
    for state_path in Path(output_directory).glob("checkpoints/*/state.json"):
        old_content = state_path.read_bytes()
        state = json.loads(old_content)
        record = state["record"]
        del record["scorer_version"], record["hook_code"]
        record["before"]["metrics"]["eval_score"] = record["latest"]["eval_score"] = score
        if record["best_by"] == "eval_score":
            record["evals"] = [[step, score] for step, _ in record["evals"]]
        state_path.write_text(json.dumps(state))
        sums_path = state_path.with_name("SHA256SUMS")
        old_digest, new_digest = (sha256(content).hexdigest() for content in (old_content, state_path.read_bytes()))
        sums_path.write_text(sums_path.read_text().replace(old_digest, new_digest))


@pytest.mark.parametrize(("best_by", "expected_steps"), [(None, [1, 2, 3]), ("eval_score", [2, 3])])
def test_baseline_of_an_earlier_scorer_is_scored_again(tmp_path, best_by, expected_steps):
    class Inflating(Trainer):
        """Inflates the logits from step 2 on, so that the run stops early."""

        def train_step(self):
            self.model.lm_head.weight.data *= 20 if self.step else 1
            return super().train_step()

    settings = {"train__score": "exact", "train__best_by": best_by, "generate__max_tokens": 1, "checkpoint__every": 1}
    patience = len(expected_steps) - 1
    recipe = make_evaluated_recipe(tmp_path, train__eval_every=1, train__patience=patience, **settings)
    crash(recipe, 2, Inflating)
    expected_loss = curve(recipe, "eval_loss")[0][1]
    store_as_unversioned_scores(recipe.output_dir, 0.75)
    result = Inflating(recipe).train()
    record = read_record(recipe)
    assert record["before"]["metrics"]["eval_score"] == result["eval_score"] == 0  # one token is no entire answer
    assert record["before"]["metrics"]["eval_loss"] == expected_loss
    assert [step for step, _ in record["evals"]] == expected_steps


def test_edited_token_loss_recomputes_dpo_reference(tmp_path):
    path = pairs(tmp_path / "pairs.jsonl", 2)
    recipe = make_recipe(tmp_path, task="dpo", data__path=path, data__eval_path=path, train__max_steps=1)
    train(recipe)
    train(changed(recipe, train__max_steps=2), define_scaled_trainer(3.0))
    assert read_record(recipe)["before"]["metrics"]["eval_loss"] == pytest.approx(math.log(2), abs=1e-5)


HOOK_SOURCE = """
SCALE = 2
def shift(losses):
    return losses + 1
class Custom(Trainer):
    power = 3
    def token_loss(self, logits, targets):
        return shift(SCALE * logits.sum(-1) ** self.power)  # comment
    def on_step_end(self, metrics):
        print(4)
"""


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ("SCALE = 2", "SCALE = 5", True),
        ("+ 1", "- 1", True),
        ("power = 3", "power = 5", True),
        ("sum", "mean", True),
        ("# comment", "\n\n", False),
        ("print(4)", "print(5)", False),
    ],
)
def test_hook_fingerprint_follows_scoring_code(tmp_path, old, new, is_changed):
    fingerprints = set()
    for source in (HOOK_SOURCE, HOOK_SOURCE.replace(old, new)):
        namespace = {"__name__": "recipe", "Trainer": Trainer}
        exec(source, namespace)
        trainer = object.__new__(namespace["Custom"])
        fingerprints.add(compute_hook_fingerprint(find_user_hooks(trainer, object.__new__(Task))))
    assert len(fingerprints) == 1 + is_changed


def test_teacher_may_move_but_not_change(tmp_path):
    teacher = tiny.save(tmp_path / "teacher", initializer_range=0.2)
    recipe = make_recipe(tmp_path, task="distill", distill__teacher=teacher, train__max_steps=3)
    crash(recipe, 3)
    moved_teacher = shutil.copytree(teacher, f"{teacher}-moved")
    tiny.save(teacher, initializer_range=0.3)
    with pytest.raises(UserError, match="the teacher had"):
        train(recipe)
    assert steps_trained(changed(recipe, distill__teacher=moved_teacher)) == [3]


def test_changed_adapter_base_is_refused_on_resume(tmp_path):
    recipe = make_recipe(tmp_path, train__max_steps=3)
    base = AutoModelForCausalLM.from_pretrained(recipe.model.name)
    peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"])).save_pretrained(tmp_path / "adapter")
    stage = changed(recipe, model__name=str(tmp_path / "adapter"))
    crash(stage, 3)
    tiny.save(recipe.model.name, initializer_range=0.2)
    with pytest.raises(UserError, match="the starting model had"):
        train(stage)


class Diverging(Trainer):
    """Reverses the training loss from step 2 on, so that step 1 is the best."""

    def token_loss(self, logits, targets):
        sign = -5 if self.step > 1 and torch.is_grad_enabled() else 1
        return sign * super().token_loss(logits, targets)


def test_final_model_is_the_best_step_after_early_stopping(tmp_path):
    settings = {"train__eval_every": 1, "train__patience": 2, "checkpoint__keep": 1, "checkpoint__keep_best": False}
    recipe = make_evaluated_recipe(tmp_path, optim__betas=(0.0, 0.999), **settings)
    trainer = Diverging(recipe)
    result = trainer.train()
    losses = dict(curve(recipe, "eval_loss"))
    assert trainer.step == 3 and losses[1] < losses[3] - 0.1
    final = Path(recipe.output_dir, "final")
    assert compute_reference_loss(final, trainer) == pytest.approx(losses[1], rel=1e-5)
    assert (result["step"], result["eval_loss"]) == (1, losses[1])
    assert re.search(rf"for 1 steps?.*loss {losses[1]:.4g}", (final / "README.md").read_text(), re.DOTALL)
    torch.testing.assert_close(trainer.model.state_dict(), weights(recipe), rtol=0, atol=0)
    torch.testing.assert_close(load_file(export(recipe) / "model.safetensors"), weights(recipe), rtol=0, atol=0)

    finished = Diverging(recipe)
    assert finished.train() == result
    assert finished.evaluate()["eval_loss"] == pytest.approx(losses[1], rel=1e-5)
    assert steps_trained(changed(recipe, train__epochs=3), Diverging) == [4]
    assert checkpoints(recipe) == ["step-00000001", "step-00000004"]


@pytest.mark.parametrize(("max_steps", "expected_steps"), [(2, 2), (9, 3)])
def test_run_without_any_gradient_is_refused(tmp_path, monkeypatch, max_steps, expected_steps):
    monkeypatch.setattr("trainer.run.run.MAX_ZERO_GRADIENT_STEPS", 3)
    recipe = make_recipe(tmp_path, train__epochs=None, train__max_steps=max_steps, checkpoint__every=None)
    with pytest.raises(UserError, match=f"non-zero gradient in {expected_steps} attempts"):
        train(recipe, define_scaled_trainer(0.0))
    assert not {"final", "checkpoints"} & {path.name for path in Path(recipe.output_dir).iterdir()}


@pytest.mark.parametrize("beta", [0.0, 0.1])
def test_grpo_steps_without_signal_are_not_refused(tmp_path, monkeypatch, capfd, beta):
    class ConstantReward(Trainer):
        def score(self, answer, record):
            return 1.0

    monkeypatch.setattr("trainer.run.run.MAX_ZERO_GRADIENT_STEPS", 1)
    settings = {"grpo__answers": 2, "grpo__beta": beta, "generate__max_tokens": 2, "train__max_steps": 1}
    assert train(make_recipe(tmp_path, task="grpo", **settings), ConstantReward).step == 1
    assert "No step had a learning signal" in capfd.readouterr().err


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_extended_schedule_is_continuous(schedule):
    config = OptimConfig(schedule=schedule)
    rates = [rate(config, step, 100) for step in range(1, 101)]
    rates += [rate(config, step, 200, [[100, 100]]) for step in range(101, 106)]
    rates += [rate(config, step, 400, [[100, 100], [105, 200]]) for step in range(106, 401)]
    assert max(abs(second - first) for first, second in pairwise(rates[10:])) < 0.04
    assert rates[145:] == [rate(config, step, 400) for step in range(146, 401)]


def test_extended_run_uses_the_transition_after_a_resume(tmp_path):
    recipe = make_recipe(tmp_path, optim__warmup=0, train__max_steps=3)
    train(recipe)
    crash(extended := changed(recipe, train__max_steps=6), 5)
    train(extended)
    # From 1/3 of the peak to the longer run's 3/6, 2/6 and 1/6, a third more at each step
    expected = [1, 2 / 3, 1 / 3, 2 / 9 + 1 / 6, 1 / 9 + 2 / 9, 1 / 6]
    assert [value for _, value in curve(recipe, "lr")] == pytest.approx([1e-2 * factor for factor in expected])


def test_documented_length_normalisation_counts_targets(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "subclassing.md").read_text(encoding="utf-8")
    namespace = {"Trainer": Trainer}
    exec(re.search(r"(class LengthNormalised.*?)```", page, re.DOTALL)[1], namespace)
    sample = Sample(list(range(9)), [-100] * 5 + [5, 6, 7, 8])
    terms = namespace["LengthNormalised"](make_recipe(tmp_path, "unused")).sample_loss(torch.tensor([-6.0]), [sample])
    assert (terms["length"].item(), terms["loss"].item()) == (4, 3)
