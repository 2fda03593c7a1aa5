"""Which labels are one class, which are none, and what the summary says of them."""

import datasets
import pytest
from prepared import config, jsonl, prepared

from trainer.errors import UserError


def classified(tmp_path, labels, **settings):
    return prepared(
        jsonl(tmp_path / "a.jsonl", [{"text": "Q", "label": x} for x in labels]), task="classify", **settings
    )


def names(data, samples=None):
    return [data.classes[sample.labels[0]] for sample in samples or data.train]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Positive", "positive", "positive", "NEGATIVE", "negative"], ["positive"] * 3 + ["negative"] * 2),
        (["café", "café", "cafe\u0301", "ｔｅａ", "tea", "tea"], ["café"] * 3 + ["tea"] * 3),
        (["01", 1, "1.00", "+1", 10, "1e1"], ["1"] * 4 + ["10"] * 2),
        ([True, "TRUE", False], ["true", "true", "false"]),
    ],
)
def test_spellings_of_a_label_are_one_class(tmp_path, labels, expected):
    data = classified(tmp_path, labels)
    assert names(data) == expected and len(data.classes) == 2
    assert "are read as one class" in data.summary()
    assert all(f"{name} ({expected.count(name)})" in data.summary() for name in expected)


def test_evaluation_labels_and_the_models_head_may_be_spelled_otherwise(tmp_path):
    model = config()
    model.id2label = {0: "POS", 1: "NEG"}
    held = jsonl(tmp_path / "b.jsonl", [{"text": "Q", "label": "Neg"}])
    data = classified(tmp_path, ["neg", "pos"], eval_path=held, model=model)
    assert data.classes == ["POS", "NEG"] and names(data, data.evals[held]) == ["NEG"]


def test_a_data_set_may_tell_case_apart_and_leave_rows_unlabelled():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["a", "A"]))
    dataset = datasets.Dataset.from_dict({"text": ["Q"] * 3, "label": [1, -1, 0]}, features)
    data = prepared(train_dataset=dataset, task="classify")
    assert names(data) == ["A", "a"] and data.counts.dropped == 1


@pytest.mark.parametrize(
    ("labels", "is_class"),
    [
        ([0, 1, 2, -1], False),
        ([-1, 0, 1, 2], False),
        (["yes", -1, "no"], False),
        ([1, -1], True),
        ([-1, 0, 1], True),
        ([2, 1, 0, -1, -2], True),
    ],
)
def test_minus_one_is_a_class_only_on_a_scale_around_zero(tmp_path, labels, is_class):
    data = classified(tmp_path, labels)
    assert names(data) == [str(label) for label in labels if is_class or label != -1]
    assert (data.counts.records, data.counts.dropped) == (len(labels), 0 if is_class else 1)
    assert "-1" in data.summary()


def test_scores_do_not_become_classes(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,3.8\nb,2\nc,1\n")
    with pytest.raises(UserError, match=r"a\.csv:2: .*3\.8"):
        prepared(tmp_path / "a.csv", task="classify", bad_records="skip")


def test_a_list_in_a_cell_is_several_labels(tmp_path):
    (tmp_path / "a.csv").write_text('text,labels\na,"[3, 2]"\nb,[1]\nc,"[1, 2]"\n')
    data = prepared(tmp_path / "a.csv", task="classify")
    assert data.class_counts() == {"1": 2, "2": 2, "3": 1}
    assert [sample.extras["classes"] for sample in data.train] == [(1, 2), (0,), (0, 1)]


def test_the_text_may_go_by_another_name(tmp_path):
    (tmp_path / "a.csv").write_text("label,review\n1,Quick\n0,Cold\n")
    (tmp_path / "b.csv").write_text("text,label\nQuick,1\nCold,0\n")
    first, second = (prepared(tmp_path / name, task="classify") for name in ("a.csv", "b.csv"))
    assert list(first.digests.values()) == list(second.digests.values())
