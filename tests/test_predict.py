"""`predict` keeps every record and field, writes the format of its file name, and continues after an interruption."""

import base64
import csv
import gzip
import json
import tracemalloc

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import transformers

from trainer import ClassifyTrainer, Recipe, Sample, UserError, main
from trainer.commands import predict, record_writers
from trainer.commands.record_writers import write_records
from trainer.tasks import Classify

TEXTS = ["one", "two three", "four", "five six seven", "eight"]
RECORDS = [
    {"id": 1, "text": "=1+1", "raw": b"\xff\x00", "mixed": 1, "empty": {}},
    {"id": 2**60, "text": '-5, "é"\n\x01', "mixed": "a", "late": {"p": [0.5]}},
]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    model = tiny.model("bert", transformers.AutoModelForSequenceClassification, num_labels=3)
    model.config.architectures = [type(model).__name__]
    model.save_pretrained(directory)
    tiny.tokenizer().save_pretrained(directory)
    return directory


def run_predict(model, data, output):
    main(arguments=["predict", "--model.name", str(model), "--data.path", str(data), "--to", str(output)])
    return [json.loads(line) for line in output.read_text().splitlines()]


def write_texts(path, texts=TEXTS):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def test_directory_yields_all_records_and_fields(classifier, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "dev_team.csv").write_text("text,note,note,prediction\none,a,b,old\n")
    pq.write_table(pa.table([["two"], [b"\xff"], [7]], names=["text", "id", "id"]), data / "test.parquet")
    write_texts(data / "train.jsonl", ["three"])
    actual = run_predict(classifier, data, tmp_path / "out.jsonl")
    expected = transformers.pipeline("text-classification", str(classifier))(["one", "two", "three"])
    for record, top in zip(actual, expected, strict=True):
        assert record.pop("prediction_2") == top["label"]
        assert record.pop("probabilities")[top["label"]] == pytest.approx(top["score"], abs=1e-5)
    assert actual == [
        {"text": "one", "note": "a", "note_3": "b", "prediction": "old"},
        {"text": "two", "id": base64.b64encode(b"\xff").decode(), "id_3": 7},
        {"text": "three"},
    ]


def test_interrupted_predict_continues_and_never_replaces_output(classifier, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(predict, "MAX_CHUNK_RECORDS", 2)
    data = write_texts(tmp_path / "data.jsonl")
    expected = run_predict(classifier, data, tmp_path / "expected.jsonl")
    (directory := tmp_path / "out").mkdir()
    classify = predict._classify
    chunk_sizes = []

    def interrupt_second_chunk(trainer, engine, samples):
        chunk_sizes.append(len(samples))
        if len(chunk_sizes) == 2:
            raise KeyboardInterrupt
        if len(chunk_sizes) == 3:
            (directory / "a.jsonl").write_text("another process")
        return classify(trainer, engine, samples)

    monkeypatch.setattr(predict, "_classify", interrupt_second_chunk)
    with pytest.raises(SystemExit, match="130"):
        run_predict(classifier, data, directory / "a.jsonl")
    (log,) = directory.iterdir()
    log.write_text(log.read_text() + '{"predic')  # a write that a kill truncated
    with pytest.raises(SystemExit, match="2"):
        run_predict(classifier, data, directory / "a.jsonl")
    assert "created by another process" in capsys.readouterr().err
    assert run_predict(classifier, data, directory / "b.jsonl") == expected
    assert chunk_sizes == [2, 2, 2, 1]
    assert (directory / "a.jsonl").read_text() == "another process"
    assert sorted(path.name for path in directory.iterdir()) == ["a.jsonl", "b.jsonl"]


def test_render_cannot_hide_an_input_column(classifier, tmp_path):
    class Popping(ClassifyTrainer):
        def render(self, record):
            return super().render({"text": record.pop("prediction"), "label": "0"})

    (data := tmp_path / "data.jsonl").write_text('{"prediction": "one"}')
    flags = ["--model.name", str(classifier), "--data.path", str(data), "--to", str(tmp_path / "out.jsonl")]
    main(Recipe(task="classify"), Popping, arguments=["predict", *flags])
    actual = json.loads((tmp_path / "out.jsonl").read_text())
    assert actual["prediction"] == "one" and actual["prediction_2"].startswith("LABEL_")


def test_unknown_extension_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_predict("unread", "unread", tmp_path / "out.pdf")
    assert "names no format" in capsys.readouterr().err


def write_file(path, records=RECORDS):
    write_records(lambda: iter(records), path, path)
    return path


def test_json_formats(tmp_path):
    expected = [RECORDS[0] | {"raw": "/wA="}, RECORDS[1]]
    assert json.loads(write_file(tmp_path / "a.json").read_bytes()) == expected
    assert (
        list(map(json.loads, gzip.decompress(write_file(tmp_path / "a.jsonl.gz").read_bytes()).splitlines()))
        == expected
    )


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.TSV", "\t")])
def test_delimited_formats_escape_only_formulas(tmp_path, name, delimiter):
    with open(write_file(tmp_path / name), encoding="utf-8", newline="") as file:
        assert list(csv.reader(file, delimiter=delimiter)) == [
            ["id", "text", "raw", "mixed", "empty", "late"],
            ["1", "'=1+1", "/wA=", "1", "{}", ""],
            [str(2**60), RECORDS[1]["text"], "", "a", "", '{"p": [0.5]}'],
        ]


def test_parquet_unifies_types_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(record_writers, "PARQUET_BATCH_ROWS", 1)
    assert pq.read_table(write_file(tmp_path / "a.parquet")).to_pylist() == [
        RECORDS[0] | {"mixed": "1", "empty": "{}", "late": None},
        RECORDS[1] | {"raw": None, "empty": None},
    ]


def test_xlsx_stores_text_as_text_and_refuses_overlong_cell(tmp_path):
    _, first, second = openpyxl.load_workbook(write_file(tmp_path / "a.xlsx")).active.iter_rows()
    assert (first[0].value, first[1].value, first[1].data_type) == (1, "=1+1", "s")
    assert (second[0].value, openpyxl.utils.escape.unescape(second[1].value)) == (str(2**60), RECORDS[1]["text"])
    with pytest.raises(UserError, match="32,767 characters"):
        write_file(tmp_path / "b.xlsx", [{"text": "a" * 40_000}])


def test_evaluation_from_top_indices_matches_pipeline(classifier, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("trainer.tasks.classify.MAX_STORED_LOGITS", 2)
    labels = [top["label"] for top in transformers.pipeline("text-classification", str(classifier))(TEXTS)]
    data = tmp_path / "data.csv"
    wrong_label = next(label for label in ("LABEL_0", "LABEL_1") if label != labels[0])
    data.write_text("text,label\n" + "".join(map("{},{}\n".format, TEXTS, [wrong_label, *labels[1:]])))
    main(arguments=["evaluate", "--json", "--model.name", str(classifier), "--data.eval_path", str(data)])
    assert json.loads(capsys.readouterr().out)["eval_accuracy"] == pytest.approx(4 / 5)
    assert [record["prediction"] for record in run_predict(classifier, data, tmp_path / "out.jsonl")] == labels


def test_evaluation_with_many_classes_is_linear():
    class_count = 10_000
    config = transformers.BertConfig(num_labels=class_count, architectures=["BertForSequenceClassification"])
    task = Classify(Recipe(task="classify"))
    task.adapt(config, None)
    samples = [Sample(np.array([1]), np.array([index])) for index in range(2000)]
    predictions = np.arange(2000.0)[:, None] // 2 * 2  # right for even classes
    assert task.prediction_width == 1
    tracemalloc.start()
    review = task.review(predictions, samples)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2**24
    assert max(map(len, review.remarks)) < 600
    expected = {"accuracy": 1 / 2, "macro_f1": 1 / 3}
    assert task.metrics(predictions, samples) == pytest.approx(expected)
