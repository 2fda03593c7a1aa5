"""Files as people save them give the clean file's records."""

import csv
import gzip
import io
import json
import random

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from prepared import END, EOS, assistant, chatml, jsonl, prepared, recipe, shown, user

from trainer.data.read import files, json_files
from trainer.data.read.options import ReadOptions
from trainer.data.read.records import MAX_CHARACTERS
from trainer.data.render.tokenizer import load_tokenizer
from trainer.errors import UserError

PAIRS = [("Who?", "007"), ("Café, or; not?", "None"), ('Say "N/A"', "N/A"), ("Two\nlines", "42")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CLEAN = [(chatml("user", question, "assistant", answer), [answer + END]) for question, answer in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter=",", header=("question", "answer"), rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


SAVED = {
    "plain.jsonl": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "lines.json": LINES,
    "lines.txt": LINES,
    "no_extension": LINES,
    "array.jsonl": json.dumps(RECORDS),
    "array.json": json.dumps(RECORDS, indent=2),
    "objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "lmflow.json": json.dumps({"type": "text2text", "instances": RECORDS}, indent=2),
    "type_last.json": json.dumps({"instances": RECORDS, "type": "text2text"}),
    "data_field.jsonl": LINES.replace('{"q', '{"data": [{}], "q'),
    "plain.csv": table(),
    "windows.csv": "\ufeff" + table().replace("\n", "\r\n") + ",\r\n\r\n",
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "plain.TSV": table("\t"),
    "header.csv": table(header=(" Question", "ANSWER ")),
    "spaces.csv": table(rows=[(" Who? ", "007 "), *PAIRS[1:]]),
    "title.csv": "Answers, as exported\n\n" + table(),
    "excel.csv": "sep=;\n" + table(";"),
    "twice.csv": table(rows=PAIRS[:2]) + table(rows=PAIRS[2:]),
    "packed.csv.gz": table(),
    "packed.jsonl.gz": LINES,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_saved_gives_the_clean_result(tmp_path, name):
    content = SAVED[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert shown(prepared(tmp_path / name).train) == CLEAN


@pytest.mark.parametrize(
    ("name", "lines"), [("windows.jsonl", [1, 3, 5, 7]), ("array.json", [2, 6, 10, 14]), ("title.csv", [4, 5, 6, 7])]
)
def test_samples_know_their_line(tmp_path, name, lines):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert [sample.source for sample in prepared(tmp_path / name).train] == [f"{tmp_path / name}:{n}" for n in lines]


def test_random_records_survive_every_container(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_HEAD", 64)
    monkeypatch.setattr(json_files, "_CHUNK", 64)
    chance, path = random.Random(0), tmp_path / "a"

    def cell():
        return "x" + "".join(chance.choices('ab ,;\t"\n\\{}[]é\u2028', k=chance.randrange(60)))

    for _ in range(30):
        records = [{"question": cell(), "answer": cell()} for _ in range(chance.randint(1, 9))]
        rows = [tuple(record.values()) for record in records]
        for suffix, text in (
            (".json", json.dumps(records, indent=chance.choice([None, 1]), ensure_ascii=False)),
            (".jsonl", "\n".join(json.dumps(record, ensure_ascii=False) for record in records)),
            (".csv", table(chance.choice(",;\t"), rows=rows)),
        ):
            path.with_suffix(suffix).write_text(text, encoding="utf-8")
            read = files.read_file(str(path.with_suffix(suffix)), ReadOptions(known_names={"question", "answer"}))
            assert [record for _, record in read] == records


def test_tables_keep_the_spaces_and_quotes_that_mean_something(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\nIt is, six\n")
    (tmp_path / "b.csv").write_text("question,answer\nQ,    return 1\n")
    (tmp_path / "c.tsv").write_text('question\tanswer\n"Q" he said\t"A\nR\tB"\n')
    trained = [runs[0] for _, runs in shown(prepared(tmp_path).train)]
    assert trained == [" six" + EOS, "    return 1" + END, '"A' + END, 'B"' + END]


def test_a_known_word_in_the_data_is_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("speaker,line\nuser,hello\n")
    assert list(files.read_file(str(tmp_path / "a.csv"), ReadOptions(known_names={"user"}))) == [
        (2, {"speaker": "user", "line": "hello"})
    ]


def test_a_setting_gives_a_document_a_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"[1] one \r\n\r\ntwo")
    assert [text for text, _ in shown(prepared(tmp_path / "a.txt", documents="line").train)] == [
        "[1] one" + EOS,
        "two" + EOS,
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_then_read(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes(table().encode(encoding))
    with pytest.raises(UserError, match=r"a\.csv .*data\.encoding"):
        prepared(tmp_path / "a.csv", bad_records="skip")
    assert shown(prepared(tmp_path / "a.csv", encoding=encoding).train) == CLEAN


BROKEN = {
    "cut.jsonl": (LINES + '{"question": "Q', r":5: .*not valid JSON"),
    "cut.json": (json.dumps(RECORDS, indent=2)[:-1], r":18: .*ends early"),
    "comma.json": (json.dumps(RECORDS, indent=2).replace('not?",', 'not?"'), r":8: not valid JSON"),
    "minified.json": (json.dumps([*RECORDS, {}]), r":1 \(record 5 on that line\)"),
    "two_lists.json": (json.dumps(RECORDS) * 2, "more follows"),
    "deep.jsonl": (LINES + '{"a":' + "[" * 100_000, r":5: .*nested over"),
    "deep.json": ("[" * 100_000, r":1: .*nested over"),
    "large.jsonl": ("a" * (MAX_CHARACTERS + 1), r":1: .*16,000,000 characters"),
    "large.json": ('[{"text": "' + "a" * (MAX_CHARACTERS + 1) + '"}]', r":1: .*16,000,000 characters"),
    "ragged.csv": (table() + "one,two,three\n", r":7: .*3 cells"),
    "quote.csv": (table() + 'Q,"open\nR,B\n', r":7: .*quote"),
    "same.csv": ("question,answer,answer\nQ,A,B\n", "two columns"),
    "empty.csv": ("", "no records"),
    "empty.jsonl": ("\n", "no records"),
    "not.parquet": ("text", "cannot be read"),
    "not.jsonl.gz": ("text", "cannot be read"),
    "sheet.xlsx": ("PK\x03\x04\0\0\0\0", "no whole .xlsx"),
    "sheet.ods": ("PK\x03\x04\0\0\0\0", "unknown kind"),
    "not.jsonl.zst": ("text", "cannot be read"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_names_the_cause(tmp_path, name):
    (tmp_path / name).write_text(BROKEN[name][0], encoding="utf-8")
    with pytest.raises(UserError, match=BROKEN[name][1]):
        prepared(tmp_path / name)


@pytest.mark.parametrize("container", ["jsonl", "parquet", "dataset", "disk"])
def test_records_with_different_tool_arguments_render_as_they_would_alone(tmp_path, container):
    tokenizer = load_tokenizer(recipe(chat_template="plain"), tiny.tokenizer())
    calls = [{"name": "f", "arguments": {"city": "Oslo"}}, {"name": "g", "arguments": {"days": 2}}]
    records = [{"messages": [user("Q"), assistant("", tool_calls=[{"function": call}])]} for call in calls]
    path, dataset = tmp_path / f"a.{container}", None
    if container == "jsonl":
        jsonl(path, records)
    elif container == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif container == "disk":
        datasets.DatasetDict(train=datasets.Dataset.from_list(records)).save_to_disk(path)
    else:
        path, dataset = None, datasets.Dataset.from_list(records).with_format("numpy")
    texts = [text for text, _ in shown(prepared(path, tokenizer, train_dataset=dataset).train)]
    assert texts == [tokenizer.apply_chat_template(record["messages"], tokenize=False) for record in records]


def test_folders_globs_and_lists(tmp_path):
    first, second = jsonl(tmp_path / "train-0.jsonl", RECORDS[:2]), jsonl(tmp_path / "train-1.jsonl", RECORDS[2:3])
    jsonl(tmp_path / "test.jsonl", RECORDS[3:])
    (tmp_path / "README.txt").write_text("About")
    data = prepared(tmp_path, eval_path=tmp_path)
    assert (shown(data.train), shown(data.evals[str(tmp_path)])) == (CLEAN[:3], CLEAN[3:])
    assert "test.jsonl" in data.summary()
    assert shown(prepared(tmp_path / "train-*").train) == CLEAN[:3]
    mixed = prepared([second, first], eval_path=[first, second])
    assert mixed.train.parts.tolist() == [0, 1, 1]
    assert mixed.duplicates() == {first: 2, second: 1}


def test_hub_names_and_mistyped_paths(monkeypatch):
    asked = []

    def load_dataset(name, subset, split):
        asked.append((name, subset, split))
        whole = datasets.Dataset.from_list(RECORDS)
        return whole if split else datasets.DatasetDict(train=whole.select([0]), test=whole.select([1]))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    data = prepared("owner/name:main@train[:4]", eval_path="owner/name")
    assert (shown(data.train), shown(data.evals["owner/name"])) == (CLEAN, CLEAN[1:2])
    with pytest.raises(UserError, match="matches no file"):
        prepared("dta/train.jsonl")
    assert asked == [("owner/name", "main", "train[:4]"), ("owner/name", None, None)]
