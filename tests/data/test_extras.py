"""Extras, weights and schemas reach the loss as they were given."""

import hashlib
import json
import random
from dataclasses import dataclass

import numpy as np
import pytest
import tiny
import torch
from prepared import END, EOS, assistant, jsonl, prepared, recipe, shown, user

from trainer.batch import Sample
from trainer.data.render.renderer import Renderer
from trainer.data.schema import Schema
from trainer.data.store import samples as store
from trainer.errors import UserError
from trainer.tasks.schemas import Feedback

GOOD = {"question": "Q", "answer": "A"}


@dataclass(frozen=True)
class Scored(Sample):
    scores: list = None
    topic: str = ""


def plain(sample):
    return {name: np.asarray(value).tolist() for name, value in sample.extras.items()}


def from_render(tmp_path, results, **settings):
    path = jsonl(tmp_path / "a.jsonl", [{"n": n} for n in range(len(results))])
    return prepared(path, render=lambda record: results[record["n"]], **settings)


def test_every_way_to_give_an_extra(tmp_path):
    ids = [5, 6, 7]
    results = [
        {"input_ids": ids, "scores": [0.1, 0.2, 0.3], "topic": "é", "hard": True, "level": np.float64(1 / 3)},
        {"input_ids": ids, "extras": {"scores": torch.tensor([1, 2, 2**40])}, "nothing": None},
        Sample(ids, ids, {"flags": [True, False, True]}),
        Scored(ids, ids, scores=[1.5, 2, 3], topic="b"),
        {"input_ids": [0, *ids], "attention_mask": [0, 1, 1, 1], "scores": [9, 1, 2, 3]},
        {"input_ids": ids, "offsets": [(0, 1)] * 3},
    ]
    data = from_render(tmp_path, results)
    assert list(map(plain, data.train)) == [
        {"scores": [0.1, 0.2, 0.3], "topic": "é", "hard": True, "level": 1 / 3},
        {"scores": [1, 2, 2**40]},
        {"flags": [True, False, True]},
        {"scores": [1.5, 2, 3], "topic": "b"},
        {"scores": [1, 2, 3]},
        {},
    ]
    assert "'offsets' is left out" in data.summary()
    with pytest.raises(UserError, match=r"a\.jsonl:1: scores has 2 entries and input_ids 3"):
        from_render(tmp_path, [{"input_ids": ids, "scores": [1, 2]}])


@pytest.mark.parametrize("settings", [{"overlong": "truncate"}, {"overlong": "split"}, {"mode": "blocks"}])
def test_extras_stay_with_their_tokens(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(store, "_CHUNK", 16)
    chance = random.Random(0)
    results = []
    for number in range(30):  # a token's id tells its record and its place there
        ids = list(range(10 * number + 10, 10 * number + 10 + chance.randint(2, 10)))
        late = {"half": [token / 2 for token in ids]} if number > 8 and number % 2 else {}
        results.append({"input_ids": ids, "number": number, "weight": number % 3 + 1, **late})
    data = from_render(tmp_path, results, max_length=4, **settings)
    for sample in data.train:
        numbers = sample.input_ids // 10 - 1
        halves = np.where((numbers > 8) & (numbers % 2 == 1), sample.input_ids / 2, 0)
        assert (sample.numbers("number") == numbers).all() and (sample.weight == numbers % 3 + 1).all()
        assert (sample.extras.get("half", 0) == halves).all()
    if settings != {"overlong": "truncate"}:
        assert sorted(np.concatenate([s.input_ids for s in data.train])) == [i for r in results for i in r["input_ids"]]


def test_the_digest_is_format_1s_until_there_is_a_new_extra(tmp_path):
    def digest(**extras):
        return next(iter(from_render(tmp_path, [{"input_ids": [5, 6], **extras}]).digests.values()))

    def stored(types):
        arrays = (np.int64([2]), np.int32([5, 6]), np.int32([5, 6]), np.int8(types))
        return hashlib.sha256(json.dumps([]).encode() + b"".join(array.tobytes() for array in arrays)).hexdigest()

    assert digest() == digest(weight=1) == stored([0, 0])
    assert digest(token_type_ids=[0, 1]) == stored([0, 1])
    changes = [{}, {"weight": 2}, {"a": 2}, {"a": 3}, {"b": 3}, {"a": [1, 2]}, {"a": [2, 1]}, {"a": "x"}]
    assert len({digest(**extras) for extras in changes}) == len(changes)


@pytest.mark.parametrize(
    ("task", "record"),
    [
        ("sft", GOOD),
        ("sft", {"messages": [user("Q"), assistant("A")]}),
        ("sft", {"prompt": "Q", "completion": "A"}),
        ("sft", {"text": "Q A"}),
        ("sft", {"input_ids": [5, 6]}),
        ("dpo", {"question": "Q", "chosen": "A", "rejected": "B"}),
        ("classify", {"text": "Q"}),
    ],
)
def test_every_format_takes_a_weight(tmp_path, task, record):
    labels = [{"label": label} if task == "classify" else {} for label in "abab"]
    records = [record | label | {"weight": weight} for label, weight in zip(labels, (3, "0.5", 0, None), strict=True)]
    data = prepared(jsonl(tmp_path / "a.jsonl", records), task=task)
    assert [sample.weight for sample in data.train] == np.repeat([3, 0.5, 1], 2 if task == "dpo" else 1).tolist()
    assert data.counts.dropped == 1 and "the weight is 0" in data.summary()


@pytest.mark.parametrize("weight", [-1, "heavy", "1,5", True, [2], float("inf"), float("nan"), 10**400])
def test_a_weight_that_is_no_number_is_a_bad_record(tmp_path, weight):
    path = jsonl(tmp_path / "a.jsonl", [GOOD, GOOD | {"weight": weight}])
    with pytest.raises(UserError, match=r"a\.jsonl:2: the weight is"):
        prepared(path)
    assert prepared(path, bad_records="skip").counts.skipped == 1
    assert len(prepared(path, columns={"weight": ""}).train) == 2


def test_a_weight_passes_through_an_overridden_render(tmp_path):
    data = prepared(jsonl(tmp_path / "a.jsonl", [GOOD | {"weight": 2}]), render=Renderer(recipe(), tiny.tokenizer()))
    assert data.train[0].extras == {"weight": 2}


def test_feedback_keeps_bad_answers_and_says_so(tmp_path):
    records = [
        {"prompt": "Q", "completion": "A", "label": False},
        {"prompt": [user("Q")], "completion": [assistant("B")], "label": "TRUE"},
        {"messages": [user("Q"), assistant("A"), user("R"), assistant("C")], "kto_tag": 0},
    ]
    data = prepared(jsonl(tmp_path / "a.jsonl", records), schema=Feedback())
    assert [trained for _, trained in shown(data.train)] == [["A" + EOS], ["B" + END], ["C" + END]]
    assert [sample.extras for sample in data.train] == [{"desirable": flag} for flag in (False, True, False)]
    with pytest.raises(UserError, match=r":1: the label is 'good'"):
        prepared(jsonl(tmp_path / "a.jsonl", [GOOD | {"label": "good"}]), schema=Feedback())


def test_the_cache_never_serves_another_schemas_samples(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [GOOD | {"label": True}])
    state = {}

    class Own(Schema):
        def extras(self, cells, columns):
            return dict(state)

    assert prepared(path).train[0].extras == {}
    assert prepared(path, schema=Feedback()).train[0].extras == {"desirable": True}
    for state["level"] in (1, 2):
        assert prepared(path, schema=Own()).train[0].extras == state
