"""Documents, folders, tables without a header, workbooks, compressed files and Arrow's nulls."""

import datetime
import json
import os
import random

import datasets
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from prepared import EOS, assistant, jsonl, prepared, recipe, rendered, shown, user

from trainer.console import say
from trainer.data.read import documents
from trainer.data.read.files import read_file
from trainer.data.read.options import ReadOptions
from trainer.data.read.sources import find_source
from trainer.data.render.tokenizer import load_tokenizer
from trainer.errors import UserError
from trainer.recipe import Recipe

ARTICLE = "# Tides\n\nHigh water comes a little\nlater each day, question, answer\n\n\tleave on the ebb."
GOOD = {"question": "Q", "answer": "A"}


def records(path, **options):
    known = {"question", "answer", "text", "label"}
    return [record for _, record in read_file(str(path), ReadOptions(known_names=known, **options))]


def tokens(samples):
    return np.concatenate([sample.input_ids for sample in samples]).tolist()


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("name", ["a.txt", "a.md"])
def test_a_text_file_is_one_document(tmp_path, name):
    (tmp_path / name).write_bytes(("\ufeff" + ARTICLE + "\n").replace("\n", "\r\n").encode())
    data = prepared(tmp_path / name)
    assert [text for text, _ in shown(data.train)] == [ARTICLE + EOS] and data.counts.records == 1


@pytest.mark.parametrize("mode", ["pack", "blocks"])
def test_a_long_document_has_the_tokens_of_the_whole_text(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(documents, "PASSAGE", 200)
    text = (
        "".join(random.Random(0).choices([*tiny.TEXT.split(), " ", " ", "  ", "\n", "\n\n", ". ", "猫"], k=2000)) + "."
    )
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    expected = tiny.tokenizer()(text + EOS)["input_ids"]
    data = prepared(tmp_path / "a.txt", max_length=50, mode=mode)
    assert tokens(data.train) == expected and (data.train.lengths[:-2] == 50).all()
    assert (data.counts.records, data.counts.cut_tokens) == (1, 0)
    split = prepared(tmp_path / "a.txt", max_length=50, mode=mode, eval_fraction=0.1)
    (held,) = map(tokens, split.evals.values())
    assert tokens(split.train) + held == expected and 0.08 < len(held) / len(expected) < 0.12
    if mode == "pack":
        cut = prepared(tmp_path / "a.txt", max_length=50, overlong="truncate")
        assert tokens(cut.train) == expected[:50] and cut.counts.cut_tokens == len(expected) - 50
        for overlong in ("truncate", "drop", "error", "split"):
            whole = prepared(tmp_path / "a.txt", max_length=len(expected), overlong=overlong)
            assert (tokens(whole.train), len(whole.train), whole.counts.split) == (expected, 1, 0)
        with pytest.raises(UserError, match="over the limit"):
            prepared(tmp_path / "a.txt", max_length=len(expected) - 1, overlong="error")


def test_a_table_in_a_text_file(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("question\tanswer\nCafé?\tOui\n", encoding="utf-8")
    assert records(path) == [{"question": "Café?", "answer": "Oui"}]
    assert records(path, documents="file") == [{"text": "question\tanswer\nCafé?\tOui"}]
    path.write_text("good\t1\nbad\t0\n")
    with pytest.raises(UserError, match=r"data\.header.*data\.documents"):
        records(path)
    assert records(path, header=("text", "label")) == [{"text": "good", "label": "1"}, {"text": "bad", "label": "0"}]


def test_stray_quotes_do_not_swallow_rows(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text('text\tlabel\n"Great start\tpos\nmeh\tneg\n \nawful end"\tneg\nfine\tpos\n')
    assert [record["label"] for record in records(path)] == ["pos", "neg", "neg", "pos"]
    assert "quotes are read as text" in prepared(path, task="classify").summary()
    path.write_text('question\tanswer\nQ\t"def f():\n\treturn 1"\n')
    assert records(path) == [{"question": "Q", "answer": "def f():\n\treturn 1"}]


@pytest.mark.parametrize("labels", [("1", "2", "1"), ("sky", "sport", "sky")])
def test_a_table_without_a_header_loses_no_row(tmp_path, labels):
    path = tmp_path / "a.csv"
    path.write_text('"{}","Rain is due"\n"{}","We won"\n"{}","Snow"\n'.format(*labels))
    for columns in (None, {"label": labels[0], "text": "Rain is due"}):
        with pytest.raises(UserError, match=r"--data\.header '\[label, text\]'"):
            prepared(path, task="classify", columns=columns)
    data = prepared(path, task="classify", header=("label", "text"))
    assert [text for text, _ in shown(data.train)] == ["Rain is due", "We won", "Snow"]


def test_a_conversation_on_each_line(tmp_path):
    turns = [user("Q"), assistant("A")]
    for count in (1, 2):
        assert records(jsonl(tmp_path / "a.jsonl", [turns] * count)) == [{"messages": turns}] * count
    assert records(jsonl(tmp_path / "a.json", [[turns, turns]])) == [{"messages": turns}] * 2


def test_a_workbook(tmp_path):
    values = ["007", 42, 0.1 + 0.2, True, datetime.datetime(2024, 2, 1), "two_x000D_\nlines"]
    rows = [["Export"], [], ["Question", "Answer"], *(["Q", value] for value in values)]
    path = workbook(tmp_path / "a.xlsx", Notes=[["About this"]], Data=rows)
    assert [record["Answer"] for record in records(path)] == ["007", "42", "0.3", "true", "2024-02-01", "two\nlines"]
    data = prepared(path)
    assert data.train[0].source == f"{path}:4" and "and not ['Notes']" in data.summary()
    with pytest.raises(UserError, match=r"any of the sheets \['train', 'test'\]"):
        prepared(workbook(path, train=rows, test=rows))
    with pytest.raises(UserError, match=r"a\.xlsx:10: a formula gives #REF!"):
        prepared(workbook(path, Data=[*rows, ["Q", "#REF!"]]))


TITLE = [["Support tickets"], ["Exported", "2024-02-01"], []]
TICKETS = [["Ticket", "Message", "Our reply"], *([n, f"What is {n}", f"It is {n}"] for n in range(5))]
CORRECTIONS = [["Ticket", "Message", "Better", "Worse"], *([n, f"What is {n}", "one", "two"] for n in range(5))]
REPLIES = {"question": "Message", "answer": "Our reply"}


@pytest.mark.parametrize("suffix", [".xlsx", ".csv"])
def test_a_title_of_several_cells_is_not_taken_for_unknown_columns(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    if suffix == ".xlsx":
        workbook(path, Notes=[["About this"]], Tickets=TITLE + TICKETS)
    else:
        path.write_text("\n".join(",".join(map(str, row)) for row in TITLE + TICKETS))
    with pytest.raises(UserError, match=r"\['Ticket', 'Message', 'Our reply'\].*--data\.columns"):
        prepared(path)


def test_the_columns_choose_the_sheet(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Tickets=TITLE + TICKETS, Corrections=TITLE + CORRECTIONS, Notes=[["Hi"]])
    for task, names in {"sft": "answer: B", "dpo": "chosen: B, rejected: C", "classify": "label: B"}.items():
        with pytest.raises(UserError, match=rf"'Corrections' has \['Ticket', 'Message', 'Better'.*columns .*{names}"):
            prepared(path, task=task)
    chats = jsonl(tmp_path / "a.jsonl", [{"question": row[1], "answer": row[2]} for row in TICKETS[1:]])
    assert shown(prepared(path, columns=REPLIES).train) == shown(prepared(chats).train)
    rows = [{"question": row[1], "chosen": row[2], "rejected": row[3]} for row in CORRECTIONS[1:]]
    pairs = prepared(path, task="dpo", columns={"question": "Message", "chosen": "Better", "rejected": "Worse"})
    assert shown(pairs.train) == shown(prepared(jsonl(tmp_path / "b.jsonl", rows), task="dpo").train)


def test_the_cure_for_preferences_keeps_the_users_column_names(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Corrections=CORRECTIONS)
    with pytest.raises(UserError, match=r"--task dpo.*'\{question: Message, answer: Better\}'"):
        prepared(path, columns={"question": "Message", "chosen": "Better", "rejected": "Worse"})


def test_a_remark_beside_a_sheets_table_is_left_out(tmp_path):
    rows = [*TICKETS[:2], [*TICKETS[2], None, "check this one"], [None, None, None, "and this"], *TICKETS[3:]]
    remarked = prepared(workbook(tmp_path / "a.xlsx", Tickets=rows), columns=REPLIES)
    clean = prepared(workbook(tmp_path / "b.xlsx", Tickets=TICKETS), columns=REPLIES)
    assert shown(remarked.train) == shown(clean.train)
    assert f"are not used (see {tmp_path / 'a.xlsx'}:3)" in remarked.summary()


@pytest.mark.parametrize(("suffix", "codec"), [("zst", "zstd"), ("gz", "gzip"), ("bz2", "bz2")])
def test_compressed_files_are_read_whole_or_refused(tmp_path, suffix, codec):
    wanted = [{"text": str(random.Random(number).random())} for number in range(100)]
    stream = pa.BufferOutputStream()
    with pa.CompressedOutputStream(stream, codec) as file:
        file.write("".join(json.dumps(record) + "\n" for record in wanted).encode())
    path = tmp_path / f"a.jsonl.{suffix}"
    path.write_bytes(stream.getvalue().to_pybytes() * 2)
    assert records(path) == wanted * 2
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="cannot be read"):
        records(path)


def calling(name, arguments, **more):
    return {"messages": [user("Q"), assistant("", tool_calls=[{"name": name, "arguments": arguments}])], **more}


REQUIRING = json.dumps([{"name": "f", "parameters": {"properties": {"a": {}, "b": {}}, "required": ["a", "b"]}}])


@pytest.mark.parametrize(
    "rows",
    [
        [calling("f", {"a": 1, "b": None})],
        [calling("f", {"a": 1, "b": None}, tools=REQUIRING), calling("g", {"b": 2, "c": 3}, tools=REQUIRING)],
        [calling("f", {"a": 1, "b": None}, tools=REQUIRING), calling("g", {"c": 3}, tools=REQUIRING)],
    ],
)
@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_real_null_among_arguments_is_kept(tmp_path, rows, as_dataset):
    tokenizer = load_tokenizer(recipe(chat_template="plain"), tiny.tokenizer())
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "a.parquet")
    data = prepared(tmp_path / "a.parquet", tokenizer, train_dataset=datasets.Dataset(table) if as_dataset else None)
    assert shown(data.train) == [sample for row in rows for sample in rendered(row, tokenizer)]


def test_nulls_in_a_map_are_kept_and_doubtful_ones_reported(tmp_path):
    path = tmp_path / "a.parquet"
    kind = pa.struct([("arguments", pa.map_(pa.string(), pa.int8()))])
    pq.write_table(pa.table({"call": pa.array([{"arguments": [("a", None), ("b", 1)]}], kind)}), path)
    assert records(path) == [{"call": {"arguments": {"a": None, "b": 1}}}]
    pq.write_table(pa.Table.from_pylist([calling("f", {"a": 1, "b": None}), calling("f", {"a": 1, "b": 2})]), path)
    notes = []
    records(path, note=notes.append)
    assert "null arguments" in notes[0]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        jsonl(folder / name, [GOOD])


def files(path, root, evaluation=False, **settings):
    return [os.path.relpath(file, root) for file in find_source(str(path), Recipe(**settings), evaluation).files]


HELD_OUT = ["testing_data", "TestSet", "testset", "myValData", "dev2", "held-out", "HOLDOUT", "evaluation", "test/0"]
TRAINED = ["contest", "latest", "values", "devices", "attestation", "training_data", "validators"]


def test_files_named_as_test_data_are_never_trained(tmp_path):
    held, trained = (sorted(f"{name}.jsonl" for name in names) for names in (HELD_OUT, TRAINED))
    touch(tmp_path, *held, *trained)
    assert files(tmp_path, tmp_path) == files(tmp_path / "**" / "*.jsonl", tmp_path) == trained
    assert files(tmp_path, tmp_path, evaluation=True) == held
    assert (
        files(tmp_path / "testset.jsonl", tmp_path) == files(tmp_path / "test*t.jsonl", tmp_path) == ["testset.jsonl"]
    )
    for name in trained:
        (tmp_path / name).unlink()
    with pytest.raises(UserError, match="only files that are named as test"):
        prepared(tmp_path)


def test_a_folder_follows_links_leaves_notes_out_and_says_what_it_read(tmp_path):
    folder = tmp_path / "data"
    touch(tmp_path, "data/a.jsonl", "data/b.jsonl", "data/notes.txt", "data/~$a.xlsx", "elsewhere/c.jsonl")
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "linked" / "back").symlink_to(folder)
    (folder / "up").symlink_to(tmp_path)
    data = prepared(folder, eval_path=folder / "b.jsonl")
    assert data.counts.records == 2 and "read 2 files: a.jsonl, linked/c.jsonl" in data.summary()
    assert "notes.txt" in data.summary()


def test_a_run_inside_the_data_folder_is_no_data(tmp_path):
    touch(tmp_path, "a.jsonl", "old/run.json", "old/.lock", "old/metrics.jsonl", "old/final/vocab.txt")
    touch(tmp_path, "new/metrics.jsonl", "new/checkpoints/1/state.json", "new/predictions.jsonl")
    assert files(tmp_path, tmp_path, output_dir=str(tmp_path / "new")) == ["a.jsonl"]
    assert files(tmp_path / "**" / "*.json*", tmp_path, output_dir=str(tmp_path / "new")) == ["a.jsonl"]
    assert files(tmp_path / "new", tmp_path, output_dir=str(tmp_path / "new")) == ["new/predictions.jsonl"]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet", ".xlsx", ".bin"])
def test_escape_codes_in_a_files_name_stay_text(tmp_path, capsys, suffix):
    path = tmp_path / f"\x1b[2J{suffix}"
    path.write_bytes(b"\xff")
    with pytest.raises(UserError) as caught:
        prepared(path)
    say(f"Wrote {path}")
    jsonl(tmp_path / "\x1b[2J.jsonl", [GOOD])
    for text in (str(caught.value), capsys.readouterr().err, prepared(tmp_path / "*.jsonl").summary()):
        assert "\x1b" not in text and r"\x1b[2J" in text
