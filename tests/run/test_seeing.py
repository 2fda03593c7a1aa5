"""Whole runs on pictures: what they write, what they answer, and the tasks beside supervised fine-tuning."""

import base64
import io
import json
import re

import datasets
import exact
import pytest
import runs
import seeing
import tiny
import torch
from PIL import Image

from trainer import Trainer, UserError, main
from trainer.commands.verify import verify
from trainer.model.vision.probe import Trial


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    return {name: seeing.save(name, folder / name) for name in ("qwen3_vl", "qwen3_5", "gemma3", "smolvlm")}


def with_evaluation(recipe, **settings):
    return exact.changed(recipe, data__eval_path=recipe.data.path, **settings)


def mean_loss(model, source, folder, data):
    with torch.no_grad():
        return torch.cat([seeing.losses(model, seeing.processor(source), folder, r) for r in data]).mean().item()


@pytest.mark.parametrize("lora", [False, True])
def test_the_export_scores_what_the_run_reported_through_its_own_processor(tmp_path, sources, lora):
    data = seeing.records(tmp_path)
    settings = {"model__train_towers": True, "model__image_processor": {"do_image_splitting": False}}
    settings |= {"model__lora__rank": 4} if lora else {}
    recipe = seeing.recipe(tmp_path, sources["smolvlm"], data, optim__lr=1e-2, train__max_steps=3, **settings)
    reported = Trainer(with_evaluation(recipe, log__examples=3)).train()["eval_loss"]
    final = tmp_path / "run" / "final"
    assert not seeing.processor(final).image_processor.do_image_splitting
    loaded = {"folder": str(final)}
    exec(re.search(r"```python\n(.*?)```", (final / "README.md").read_text(), re.DOTALL)[1], loaded)
    model = loaded["model"] if lora else loaded["model"].model.cpu()  # of a pipeline
    assert mean_loss(model, final, tmp_path, data) == pytest.approx(reported, rel=1e-4)

    again = exact.changed(with_evaluation(recipe), model__name=str(final), model__image_processor=None)
    assert Trainer(again).evaluate()["eval_loss"] == pytest.approx(reported, rel=1e-4)

    thumbnails = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', (tmp_path / "run" / "report.html").read_text())
    assert {Image.open(io.BytesIO(base64.b64decode(text))).size for text in thumbnails} == {(96, 64), (64, 128)}


def test_a_ready_processor_is_used_and_exported(tmp_path, sources):
    data = seeing.records(tmp_path)
    processor = seeing.processor(sources["smolvlm"])
    processor.image_processor.do_image_splitting = False
    model = seeing.model(sources["smolvlm"])
    model = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())
    model.config.name_or_path = ""
    recipe = with_evaluation(seeing.recipe(tmp_path, None, data, optim__lr=1e-2))
    reported = Trainer(recipe, model, processor).train()["eval_loss"]
    final = tmp_path / "run" / "final"
    assert not seeing.processor(final).image_processor.do_image_splitting
    assert mean_loss(seeing.model(final), final, tmp_path, data) == pytest.approx(reported, rel=1e-4)


@pytest.mark.parametrize("towers", [False, True])
def test_a_resumed_run_is_the_unbroken_one_unless_a_picture_has_changed(tmp_path, sources, towers):
    settings = {"optim__lr": 1e-2, "batch__samples_per_step": 3, "train__epochs": 2, "checkpoint__every": 1}
    data = seeing.records(tmp_path)
    recipe = seeing.recipe(tmp_path, sources["qwen3_vl"], data, model__train_towers=towers, **settings)
    runs.train(runs.elsewhere(recipe))
    runs.crash(recipe, 3)
    with pytest.raises(UserError, match="image_processor"):
        runs.train(exact.changed(recipe, model__image_processor={"do_normalize": False}))
    kept = (tmp_path / "wide.png").read_bytes()
    (tmp_path / "wide.png").write_bytes((tmp_path / "other.png").read_bytes())
    with pytest.raises(UserError, match="other samples"):
        runs.train(recipe)
    (tmp_path / "wide.png").write_bytes(kept)
    assert runs.steps_trained(recipe) == [3, 4]
    runs.assert_same_run(recipe, runs.elsewhere(recipe))


@pytest.mark.parametrize(
    ("name", "plain"), [("qwen3_vl", False), ("qwen3_5", False), ("gemma3", False), ("qwen3_vl", True)]
)
def test_predictions_are_those_of_transformers(tmp_path, sources, monkeypatch, name, plain):
    if plain:
        monkeypatch.setattr(Trial, "agrees", lambda *_: False)
    data = seeing.records(tmp_path)
    recipe = seeing.recipe(tmp_path, sources[name], data, generate__max_tokens=6)
    main(recipe, arguments=["predict", "--to", str(tmp_path / "out.jsonl")])
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    model = seeing.model(sources[name])
    processor = seeing.processor(sources[name])
    assert lines == [r | {"prediction": seeing.answer(model, processor, tmp_path, r, 6)} for r in data]


def test_predict_keeps_embedded_image_as_base64(tmp_path, sources):
    picture = Image.open(tmp_path / seeing.draw(tmp_path, "a.png")).copy()
    datasets.Dataset.from_list([{"question": "What is it?", "image": picture}]).to_parquet(tmp_path / "a.parquet")
    recipe = seeing.recipe(tmp_path, sources["gemma3"], [], generate__max_tokens=3, data__path=tmp_path / "a.parquet")
    main(recipe, arguments=["predict", "--to", str(tmp_path / "out.jsonl")])
    record = {"messages": seeing.turns("<image>What is it?", ""), "images": ["a.png"]}
    expected = seeing.answer(seeing.model(sources["gemma3"]), seeing.processor(sources["gemma3"]), tmp_path, record, 3)
    found = json.loads((tmp_path / "out.jsonl").read_text())
    image_bytes = base64.b64decode(found.pop("image")["bytes"])
    assert Image.open(io.BytesIO(image_bytes)).tobytes() == picture.tobytes()
    assert found == {"question": "What is it?", "prediction": expected}


def test_dpo_s_reference_tells_pictures_apart(tmp_path, sources):
    source = sources["qwen3_vl"]
    names = [seeing.draw(tmp_path, name) for name in ("a.png", "b.png")]
    data = [{"question": "<image>What is it?", "chosen": "one", "rejected": "two", "images": [name]} for name in names]
    found = seeing.step(tmp_path, source, data, task="dpo")

    model = seeing.model(source)
    model.model.visual.requires_grad_(False)
    loss = 0
    for record in data:
        sides = [record | {"messages": seeing.turns(record["question"], record[s])} for s in ("chosen", "rejected")]
        chosen, rejected = (-seeing.losses(model, seeing.processor(source), tmp_path, side).sum() for side in sides)
        margin = chosen - rejected
        loss = loss - torch.nn.functional.logsigmoid(0.1 * (margin - margin.detach())) / len(data)
    loss.backward()
    exact.assert_matches(found, (loss.item(), exact.gradients(model)), 1e-4)


class Rewarded(Trainer):
    def score(self, answer, record):
        return len(answer)


def test_rewards_and_a_teacher_follow_the_stock_model(tmp_path, sources):
    recipe = seeing.recipe(tmp_path, sources["qwen3_vl"], seeing.records(tmp_path), generate__max_tokens=4)
    rewards = exact.changed(recipe, task="grpo", grpo__answers=2, grpo__beta=0.1, model__train_towers=True)
    assert verify(Rewarded(rewards))
    assert verify(Trainer(exact.changed(recipe, task="distill", distill__teacher=sources["qwen3_5"])))
    blind = tiny.save(tmp_path / "blind")
    with pytest.raises(UserError, match="does not see"):
        Trainer(exact.changed(recipe, task="distill", distill__teacher=blind)).train()
