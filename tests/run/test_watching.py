"""What a person sees of a run: metrics, the terminal, the report, trackers and the best checkpoint."""

import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
import tiny
import torch
from ranks import on_ranks
from rich.console import Console
from runs import (
    assert_same_run,
    changed,
    chats,
    checkpoints,
    crash,
    curve,
    elsewhere,
    lines,
    make_recipe,
    steps_trained,
    train,
)
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from trainer import Trainer, UserError, main


def evaluated(tmp_path, **settings):
    return make_recipe(tmp_path, data__eval_path=chats(tmp_path / "eval.jsonl", 4, 20), **settings)


class Page(HTMLParser):
    def __init__(self, recipe):
        super().__init__()
        self.tags, self.rows, self.text = set(), [[""]], ""
        self.feed(Path(recipe.output_dir, "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th", "div", "h2"):
            self.rows[-1].append("")

    def handle_data(self, text):
        self.text += text
        if self.rows[-1] and text != "\n":
            self.rows[-1][-1] += text


def test_metrics_are_strict_json_whatever_a_hook_logs(tmp_path):
    run = Trainer(recipe := evaluated(tmp_path, train__eval_every=4))
    run.on_step_end = lambda metrics: metrics.update(odd=float("nan"), tensor=torch.tensor([1.0, torch.inf]), at=Path())
    run.train()
    text = Path(recipe.output_dir, "metrics.jsonl").read_text()
    found = [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]
    assert [line["step"] for line in found] == [0, 1, 2, 3, 4, 4, 5, 6, 6]
    assert (found[1]["odd"], found[1]["tensor"], found[1]["at"]) == (None, [1.0, None], ".")


def greedy(model, question):
    """By transformers alone, one prompt at a time."""
    tokenizer = tiny.tokenizer()
    turns = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=8, eos_token_id=[0, 2], pad_token_id=0)
    return tokenizer.decode(answer[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)


def assert_answers(recipe):
    examples = json.loads(Path(recipe.output_dir, "run.json").read_text())["record"]["examples"]
    assert len(examples) == recipe.log.examples
    for when, folder in {"before": recipe.model.name, "after": f"{recipe.output_dir}/final"}.items():
        model = AutoModelForCausalLM.from_pretrained(folder)
        for example in examples:
            assert example[when].startswith(greedy(model, example["prompt"]).rstrip("\ufffd"))
    return examples


def test_prompts_are_answered_before_and_after_and_change_nothing(tmp_path, capfd):
    recipe = evaluated(tmp_path, log__examples=2)
    crash(recipe, 5)
    train(recipe)
    shown, examples = capfd.readouterr().err, assert_answers(recipe)
    assert examples[0]["prompt"] == "What is three plus three" and examples[0]["expected"] == "It is one two three"
    assert all(f"After:    {' '.join(example['after'].split())}" in shown for example in examples)
    assert f"Evaluation loss {curve(recipe, 'eval_loss')[-1][1]:.4g}" in shown
    assert_same_run(recipe, train(changed(elsewhere(recipe), log__examples=0)).recipe)


def _output(recipes):
    from trainer.console import console

    console.file = io.StringIO()
    for recipe in recipes:
        train(recipe)
    return console.file.getvalue()


def test_ranks_answer_too_and_only_the_first_speaks(tmp_path):
    recipe = evaluated(tmp_path, log__examples=2, parallel__sharding="fsdp", train__max_steps=2)
    recipes = [recipe, changed(elsewhere(recipe), parallel__sharding="ddp", parallel__sequence=2)]
    first, second = on_ranks(2, _output, recipes)
    assert second == "" and "\x1b" not in first and "\r" not in first
    assert re.search(r"\nstep 2/2  loss [\d.]+  [\d,]+ tokens/s  0:00:00 left\n", first)
    for recipe in recipes:
        assert_answers(recipe)


def test_a_model_that_cannot_answer_still_trains(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("trainer.generate.local.LocalSampler._complete", None)
    assert steps_trained(evaluated(tmp_path, log__examples=1)) == [1, 2, 3, 4, 5, 6]
    assert "were not answered" in capfd.readouterr().err


def test_a_terminal_gets_a_bar(tmp_path, monkeypatch):
    screen = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=100, _environ={})
    monkeypatch.setattr("trainer.report.progress.console", screen)
    recipe = train(make_recipe(tmp_path)).recipe
    assert re.search(rf"━.*step 6/6  loss {curve(recipe)[-1][1]:.4g}  [\d,]+ tokens/s.*left", screen.file.getvalue())


def test_the_report(tmp_path, monkeypatch):
    markup = "<script>alert(1)</script> <img src=x> & {{ 7 * 7 }} $^$"
    held, odd = chats(tmp_path / "eval.jsonl", 4, 20), tmp_path / "<b>$^$.jsonl"
    turns = [{"role": "user", "content": markup}, {"role": "assistant", "content": "<i>QZXJ"}]
    odd.write_text(json.dumps({"messages": turns}))
    settings = {"batch__mode": "pad_to_max", "batch__max_length": 100, "log__examples": 5}
    recipe = make_recipe(tmp_path, data__eval_path=(held, str(odd)), **settings)
    monkeypatch.setattr("trainer.report.reporter.REPORT_SECONDS", 0)
    run, during = Trainer(recipe), []
    run.on_step_end = lambda metrics: metrics["step"] == 2 and during.append(Page(recipe))
    run.train()
    assert "Step 1 of 6, running" in during[0].text and "svg" in during[0].tags

    page = Page(recipe)
    assert not page.tags & {"script", "img", "b", "i", "link"} and page.text.count(markup) >= 2
    assert all(title in page.text for title in ("finished", "Learning rate", "Gradient norm", "Tokens per second"))
    samples = [run.data.train[n] for n in range(11)]
    real, trained = 2 * sum(map(len, samples)), 2 * sum(int((s.labels != -100).sum()) for s in samples)
    expected = {"trained": trained, "prompt": real - trained, "padding": 22 * 100 - real, "shared": 0, "cut": 0}
    assert {row[0]: int(row[1].replace(",", "")) for row in page.rows if row[0] in expected} == expected

    def loss(sample):
        return run.model(torch.tensor(sample.input_ids)[None], labels=torch.tensor(sample.labels)[None]).loss.item()

    losses = {some[n].source: loss(some[n]) for some in run.data.evals.values() for n in range(len(some))}
    listed = {row[2]: float(row[0]) for row in page.rows if len(row) > 2 and row[2] in losses}
    assert list(listed) == sorted(losses, key=losses.get, reverse=True) and listed == pytest.approx(losses, rel=1e-3)


def test_tensorboard_has_each_step_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    recipe = evaluated(tmp_path, log__trackers="tensorboard")
    crash(recipe, 6)
    train(recipe)
    log = events.EventAccumulator(f"{recipe.output_dir}/tensorboard").Reload()
    for name in ("loss", "lr", "eval_loss"):
        torch.testing.assert_close(
            [(event.step, event.value) for event in log.Scalars(name)], curve(recipe, name), rtol=1e-6, atol=0
        )


def test_hooks_reach_the_trackers_through_the_accelerator(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    class Logging(Trainer):
        def on_step_end(self, metrics):
            self.accelerator.log({"double": 2.0 * self.step}, step=self.step)
            self.accelerator.get_tracker("tensorboard", unwrap=True).add_scalar("own", 7, self.step)

    run = train(make_recipe(tmp_path, log__trackers="tensorboard", train__max_steps=2), Logging)
    log = events.EventAccumulator(f"{run.recipe.output_dir}/tensorboard").Reload()
    assert [[event.value for event in log.Scalars(name)] for name in ("double", "own")] == [[2, 4], [7, 7]]
    assert run.accelerator.trackers == []


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow"])
def test_a_missing_tracker_names_its_extra_before_weights_load(tmp_path, monkeypatch, name):
    monkeypatch.setattr("trainer.report.trackers.find_spec", lambda _: None)
    run = Trainer(make_recipe(tmp_path, log__trackers=name))
    with pytest.raises(UserError, match=rf"\[{name}\] extra"):
        run.train()
    assert run.model is None


def test_a_tracker_that_fails_does_not_end_the_run(tmp_path, monkeypatch, capfd):
    pytest.importorskip("tensorboard")
    monkeypatch.setattr("accelerate.tracking.TensorBoardTracker.log", None)
    assert steps_trained(make_recipe(tmp_path, log__trackers="tensorboard")) == [1, 2, 3, 4, 5, 6]
    assert capfd.readouterr().err.count("Going on without tensorboard") == 1


class Scripted(Trainer):
    def evaluate(self):
        return super().evaluate() | {"eval_loss": [0, 3.0, 3.5, 1.0, 1.0, float("nan"), 2.0, 0.5, 0.4, 0.3][self.step]}


def test_patience_and_the_best_checkpoint_survive_a_resume(tmp_path, capfd):
    settings = {"train__epochs": 3, "train__eval_every": 1, "train__patience": 3, "checkpoint__keep": 1}
    recipe = evaluated(tmp_path, **settings)
    crash(recipe, 5, Scripted)
    assert steps_trained(recipe, Scripted) == [5, 6]
    assert "those of the best step, 3" in capfd.readouterr().err
    assert checkpoints(recipe) == ["step-00000003", "step-00000006"]
    assert steps_trained(recipe, Scripted) == [] and len(lines(recipe, "eval_loss")) == 7

    third = Trainer(elsewhere(recipe))
    third.on_step_end = lambda metrics: metrics["step"] == 3
    third.train()
    main(arguments=["export", "--output_dir", recipe.output_dir, "--from", "best"])
    best = load_file(f"{recipe.output_dir}/export/model.safetensors")
    torch.testing.assert_close(best, third.model.state_dict(), rtol=0, atol=0)


def test_losses_on_other_evaluation_data_are_not_compared(tmp_path):
    recipe = evaluated(tmp_path, train__epochs=3, train__eval_every=1, train__patience=3)
    crash(recipe, 5, Scripted)
    chats(recipe.data.eval_path, 2, 40)
    assert steps_trained(recipe, Scripted) == [5, 6, 7, 8, 9]


def test_a_run_that_starts_over_logs_its_start_once(tmp_path):
    crash(recipe := evaluated(tmp_path), 1)
    Trainer(recipe).train()
    assert [line["step"] for line in lines(recipe, "eval_loss")] == [0, 6]
