"""Data with two possible interpretations stops with its cause, and similar data with one is read."""

from dataclasses import replace

import datasets
import pytest
import tiny
from prepared import END, assistant, chatml, jsonl, prepared, rendered, shown, user

from trainer import DataConfig, ModelConfig, Recipe, TrainConfig, Trainer, UserError
from trainer.data.render.renderer import Renderer
from trainer.data.schema import Schema

PRODUCTS = "question,answer,weight,colour\nSofa?,Big,85,grey\nPen?,Small,0.01,blue\nE-book?,A file,0,\n"
NESTED = {"prompt": [user("4 plus 9?")], "reward_model": {"style": "rule", "ground_truth": "13"}}


def test_weight_beside_unused_columns_requires_a_mapping(tmp_path):
    path = tmp_path / "products.csv"
    path.write_text(PRODUCTS)
    with pytest.raises(UserError, match=r"products\.csv:2: .*'weight'.*'colour'.*\{weight: weight\}"):
        prepared(path, bad_records="skip")
    assert [sample.weight for sample in prepared(path, columns={"weight": ""}).train] == [1, 1, 1]
    assert [sample.weight for sample in prepared(path, columns={"weight": "weight"}).train] == [85, 0.01]
    path.write_text(PRODUCTS.replace("weight", "sample_weight"))
    assert [sample.weight for sample in prepared(path).train] == [85, 0.01]


def prepare_labels(labels, **settings):
    return prepared(train_dataset=[{"text": "Q", "label": label} for label in labels], task="classify", **settings)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([["O", "O", "B-LOC"], ["B-LOC", "O"], ["O", "B-PER"]], "a tag for each word"),
        ([["DET", "NOUN", "VERB", "NOUN"], ["NOUN", "VERB", "NOUN"], ["VERB"]], "a tag for each word"),
        ([[0, 0, 0, 1], [1, 0], [0, 0, 1]], "a tag for each word"),
        (["O O B-LOC", "B-LOC O"], "a tag for each word"),
        (["billing/urgent", "billing", "urgent"], "'billing/urgent'.*separator '/'"),
        (["billing\nurgent", "billing", "urgent"], "separator whitespace"),
        (["1 2", "1", "2"], "separator whitespace"),
        (["a，b", "a", "b"], "separator ','"),
        (["a;b", "b;c", "a;c"], "separator ';'"),
        (["a;b", "a", "b", "a|b"], r"separator '\|'"),
    ],
)
def test_labels_with_two_interpretations_are_refused(labels, cause):
    with pytest.raises(UserError, match=rf"{cause}.*--data\.ambiguous accept"):
        prepare_labels(labels, bad_records="skip")
    assert len(prepare_labels(labels, ambiguous="accept").train) == len(labels)


@pytest.mark.parametrize(
    "labels",
    [
        ["sport/tennis", "sport/golf", "news/local", "sport"],
        ["very good", "very bad", "good", "bad", "not good", "not bad"],
        ["A", "A+", "B", "B+", "O"],
        ["C", "C++", "C#", "R&D", "N/A"],
    ],
)
def test_class_names_may_contain_separators(labels):
    assert prepare_labels(labels).classes == sorted(labels)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"question": chatml("user", "Q"), "answer": "A"}, r"turn 1 .*im_start.*format it twice"),
        ({"question": "<s>[INST] Q [/INST]", "answer": "A"}, r"INST.*format it twice"),
        ({"question": "\n\nHuman: Q\n\nAssistant:", "answer": "A"}, "'Assistant:'"),
        ({"instruction": "### Instruction:\nQ\n\n### Response:\n", "output": "A"}, "'### Response:'"),
        ({"question": "Q", "answer": "A<|eot_id|>"}, r"turn 2 .*eot_id"),
        ({"text": "<s>[INST] Q [/INST] A </s>"}, "another model's chat template"),
        ({"prompt": "<start_of_turn>user\nQ", "completion": "A"}, "another model's chat template"),
        ({"question": "Who are you?", "answer": "I am {{name}}, made by {{author}}."}, "name.*placeholder"),
        ({"question": "<image>\nWhat is it?", "answer": "A"}, "'<image>'.*placeholder"),
        ({"question": "What is it?\n<video>", "answer": "A"}, "'<video>'.*placeholder"),
        ({"question": "Picture 1: <img>a.jpg</img> What?", "answer": "A"}, "<img>.*placeholder"),
    ],
)
def test_markers_and_placeholders_are_refused(tmp_path, record, cause):
    with pytest.raises(UserError, match=rf"a\.jsonl:1: .*{cause}.*--data\.ambiguous accept"):
        prepared(jsonl(tmp_path / "a.jsonl", [record]))
    ((text, _),) = rendered(record, ambiguous="accept")
    assert all(value in text for value in record.values())


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("What does [INST] mean?", "It opens a turn, and </s> ends one."),
        ("Greet in Jinja", "Write `Hello {{name}}`."),
        ("Keep {{name}} and translate: Hallo", "Hello {{name}}"),
        ("<video></video> shows nothing. Why?", "Strike it: <s>video</s>"),
    ],
)
def test_text_about_markers_is_trained(question, answer):
    expected = [(chatml("user", question, "assistant", answer), [answer + END])]
    assert rendered({"question": question, "answer": answer}) == expected


def test_plain_text_may_use_the_models_turn_markers():
    text = chatml("user", "Q", "assistant", "A")
    assert rendered({"text": text})[0][0].startswith(text)


@pytest.mark.parametrize("container", ["jsonl", "csv", "parquet"])
def test_dotted_names_select_nested_fields(tmp_path, container):
    path = tmp_path / f"a.{container}"
    if container == "jsonl":
        jsonl(path, [NESTED])
    elif container == "csv":
        path.write_text('question,reward_model\n4 plus 9?,"{""ground_truth"": 13}"\n')
    else:
        datasets.Dataset.from_list([NESTED]).to_parquet(path)
    data = prepared(path, columns={"answer": "reward_model.ground_truth"})
    assert shown(data.train) == [(chatml("user", "4 plus 9?", "assistant", "13"), ["13" + END])]
    assert "not used" not in data.summary()


def test_dotted_names_index_lists_and_prefer_a_literal_column():
    record = {"a.b": "Q", "a": {"b": "other"}, "choices": [{"text": "A"}]}
    expected = rendered({"messages": [user("Q"), assistant("A")]})
    assert rendered(record, columns={"question": "a.b", "answer": "choices.0.text"}) == expected
    assert list(record) == ["a.b", "a", "choices"]
    with pytest.raises(UserError, match=r"Dotted names.*reward_model\.ground_truth"):
        rendered(NESTED)


def test_a_mapped_column_must_occur_in_some_record(tmp_path):
    records = [{"question": "Q", "answer": "A"}, {"question": "Q", "answer": "A", "persona": "Be brief"}]
    path = jsonl(tmp_path / "a.jsonl", records)
    with pytest.raises(UserError, match=r"a\.jsonl:1: data\.columns names 'person' for system.*'question'"):
        prepared(path, columns={"system": "person"}, bad_records="skip")
    texts = [text for text, _ in shown(prepared(path, columns={"system": "persona"}).train)]
    assert ["Be brief" in text for text in texts] == [False, True]
    assert len(prepared(eval_path=path, columns={"weight": "importance"}).evals[path]) == 2


def test_a_nested_answer_is_the_reference_of_a_prompt(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [NESTED])
    model = ModelConfig(name=tiny.save(tmp_path / "model"))

    def prepare_prompts(answer_column):
        data = DataConfig(path=path, columns={"answer": answer_column})
        return Trainer(Recipe(task="grpo", model=model, data=data, train=TrainConfig(score="exact"))).data.train

    assert prepare_prompts("reward_model.ground_truth")[0].extras["reference"] == "13"
    with pytest.raises(UserError, match=r"'reward_model\.truth'.*reward_model\.ground_truth"):
        prepare_prompts("reward_model.truth")


def test_formats_for_inference_ignore_the_weight():
    schema = Schema()
    schema.formats = replace(schema.formats, ignores_weight=True)
    (sample,) = Renderer(Recipe(), tiny.tokenizer(), schema)({"question": "Q", "answer": "A", "weight": 0, "id": 1})
    assert shown([sample]) == rendered({"question": "Q", "answer": "A"}) and sample.weight == 1
