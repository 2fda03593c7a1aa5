"""`data.eval_fraction` keeps duplicates on one side, and a stored run keeps its split."""

import json

import numpy as np
import pytest
import tiny
from prepared import jsonl, prepared, recipe, rendered, schema_of, shown

from trainer import DataConfig, ModelConfig, Recipe, Trainer, UserError
from trainer.data.read.sources import find_sources
from trainer.data.render.renderer import Renderer
from trainer.tasks.records import rendered_records


def make_records(numbers):
    return [{"id": index, "question": f"Q{number}", "answer": "A"} for index, number in enumerate(numbers)]


def get_lines(samples):
    return [int(sample.source.rpartition(":")[2]) for sample in samples]


def compute_independent_split(record_count, eval_count, seed=0):
    return (
        np.flatnonzero(np.random.default_rng([seed, record_count]).permutation(record_count) < eval_count) + 1
    ).tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_custom_render", [False, True])
def test_duplicates_stay_on_one_side_within_and_across_paths(tmp_path, seed, has_custom_render):
    first = jsonl(tmp_path / "a.jsonl", make_records([*range(20), *range(10), *range(10)]))
    second = jsonl(tmp_path / "b.jsonl", make_records(range(10, 50)))
    settings = recipe(path=[first, second], eval_fraction=0.25, seed=seed)
    sources, _ = find_sources(settings, None, None, has_custom_render)
    data = prepared([first, second], eval_fraction=0.25, seed=seed)
    train_texts = {text for text, _ in shown(data.train)}
    renderer = Renderer(settings, tiny.tokenizer())
    for source in sources:
        eval_samples = shown(data.evals[source.name])
        assert 9 <= len(eval_samples) <= 10 and train_texts.isdisjoint(text for text, _ in eval_samples)
        scored = rendered_records(source, settings, schema_of("sft"), renderer, held_out=True)
        assert shown(sample for _, sample in scored) == eval_samples
    assert len(data.train) + sum(map(len, data.evals.values())) == 80


def test_the_split_of_distinct_records_is_the_seeded_permutation(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", make_records(range(30)))
    assert get_lines(prepared(path, eval_fraction=0.2).evals[path]) == compute_independent_split(30, 6)


def test_a_large_group_of_duplicates_stays_in_the_training_data(tmp_path):
    records = make_records([0] * 18 + [1] * 2)
    path = jsonl(tmp_path / "a.jsonl", records)
    assert shown(prepared(path, eval_fraction=0.05).evals[path]) == rendered(records[-1]) * 2
    with pytest.raises(UserError, match="its 18 records are duplicates"):
        prepared(jsonl(tmp_path / "b.jsonl", records[:18]), eval_fraction=0.1)


def test_a_stored_run_keeps_its_split_and_interpretation(tmp_path):
    records = [record | {"weight": 2} for record in make_records([*range(10)] * 3)]
    data = DataConfig(path=jsonl(tmp_path / "a.jsonl", records), eval_fraction=0.2)
    settings = Recipe(output_dir=tmp_path / "run", model=ModelConfig(name=tiny.save(tmp_path / "model")), data=data)
    (tmp_path / "run/checkpoints/step-00000002").mkdir(parents=True)
    stored_recipe = {"data": {"eval_fraction": 0.2}, "model": {}}
    for _ in range(2):  # the second time with the settings that the first continuation stores
        (tmp_path / "run/run.json").write_text(json.dumps({"record": {"recipe": stored_recipe}}))
        trainer = Trainer(settings)
        assert get_lines(trainer.data.evals[data.path]) == compute_independent_split(30, 6)
        assert trainer.data.train[0].weight == 2 and trainer.recipe.model.image_background == "white"
        stored_recipe = {"data": vars(trainer.recipe.data), "model": vars(trainer.recipe.model)}
