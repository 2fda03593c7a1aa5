"""Formulas, merged cells and totals in workbooks; the limits of workbooks and Parquet files; errors from the Hub."""

import re
import zipfile

import datasets
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub.errors import GatedRepoError
from openpyxl.styles import Font
from prepared import jsonl, prepared
from transformers import PretrainedConfig

from trainer.data.read import expansion, sheets
from trainer.data.read.files import read_file
from trainer.data.read.options import ReadOptions
from trainer.data.render.tokenizer import load_config
from trainer.errors import UserError
from trainer.recipe import ModelConfig

HEADER = ["question", "answer"]
SHEET_PART = "xl/worksheets/sheet1.xml"


def write_workbook(path, rows, merged_ranges=(), styled_cells=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for merged_range in merged_ranges:
        workbook.active.merge_cells(merged_range)
    for coordinate in styled_cells:
        workbook.active[coordinate].font = Font(bold=True)
    workbook.save(path)
    return path


def replace_in_part(path, pattern, replacement, part_name=SHEET_PART):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    parts[part_name], match_count = re.subn(pattern, lambda _: replacement, parts[part_name])
    assert match_count
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, text in parts.items():
            archive.writestr(name, text)


def read_values(path):
    return [list(record.values()) for _, record in read_file(str(path), ReadOptions(known_names={*HEADER, "system"}))]


def test_a_formula_needs_a_stored_value(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", [[*HEADER, "system"], ["Q", "A", "=A2"]])
    error = r"a\.xlsx:2: the formula in column 'system' has no stored value"
    with pytest.raises(UserError, match=error):
        prepared(path)
    replace_in_part(path, r'<c r="C2".*?</c>', '<c r="C2"><f>A2</f><v>0</v></c>')  # as XlsxWriter stores it
    with pytest.raises(UserError, match=error):
        prepared(path)
    replace_in_part(path, 'fullCalcOnLoad="1"', "", "xl/workbook.xml")
    assert read_values(path) == [["Q", "A", "0"]]
    replace_in_part(path, r'<c r="C2".*?</c>', '<c r="C2" t="str"><f>""</f><v></v></c>')
    assert read_values(path) == [["Q", "A", ""]]
    unused = write_workbook(tmp_path / "b.xlsx", [[*HEADER, "length"], ["Q", "A", "=LEN(A2)"], [None, None, "=1"]])
    assert read_values(unused) == [["Q", "A", ""]]


def test_a_merged_cell_applies_to_each_row(tmp_path):
    rows = [["Title"], ["system", *HEADER], ["S", "Q1", "A1"], [None, "Q2", "A2"], [], [None, "Q3", "A3"]]
    path = write_workbook(tmp_path / "a.xlsx", rows, ["A1:C1", "A3:A5", "B4:B5", "C4:C5"])
    assert read_values(path) == [["S", "Q1", "A1"], ["S", "Q2", "A2"], ["", "Q3", "A3"]]


@pytest.mark.parametrize("form", ["label", "formula", "csv"])
def test_a_total_row_is_not_a_record(tmp_path, form):
    rows = [HEADER, ["Total recall", 3], ["Sum", "An addition"], ["All" if form == "formula" else "Total", 77]]
    path = write_workbook(tmp_path / "a.xlsx", rows)
    if form == "formula":
        replace_in_part(path, "<v>77</v>", "<f>SUM(B2:B3)</f><v>77</v>")
    elif form == "csv":
        path = tmp_path / "a.csv"
        path.write_text("".join(f"{question},{answer}\n" for question, answer in rows))
    with pytest.raises(UserError, match=r":4: the row .* looks like a total"):
        prepared(path)
    assert len(prepared(path, bad_records="skip").train) == 2
    assert len(prepared(path, ambiguous="accept").train) == 3


def test_styled_empty_cells_are_not_read(tmp_path, monkeypatch):
    path = write_workbook(tmp_path / "a.xlsx", [HEADER, ["Q", 1]], styled_cells=["XFD1", "XFD2", "A1048576"])
    converted_values = []
    monkeypatch.setattr(sheets, "_as_shown", lambda value, _: converted_values.append(value) or str(value))
    assert read_values(path) == [["Q", "1"]] and set(converted_values) == {1}


def test_a_workbook_past_a_limit_is_refused(tmp_path, monkeypatch):
    path = write_workbook(tmp_path / "a.xlsx", [HEADER, ["Q", 77]])
    replace_in_part(path, '<row r="2"', '<row r="2000000000"')
    with pytest.raises(UserError, match=r"a\.xlsx:2000000000: .*1,048,576 rows"):
        read_values(path)
    write_workbook(path, [HEADER, ["Q", 77]])
    replace_in_part(path, "<v>77</v>", f"<v>{'7' * 16_000_001}</v>")
    with pytest.raises(UserError, match="a cell has over 16,000,000 characters"):
        read_values(path)
    monkeypatch.setattr(expansion, "MIN_LIMIT_BYTES", 2**20)
    with pytest.raises(UserError, match=r"expands to at least 16,0.*200 times its size"):
        read_values(path)


@pytest.mark.parametrize("form", ["cell", "dictionary", "nested", "delta", "list", "nulls"])
def test_a_parquet_file_past_the_expansion_limit_is_refused(tmp_path, monkeypatch, form):
    monkeypatch.setattr(expansion, "MIN_LIMIT_BYTES", 2**20)
    texts = ["a" * 40_000] * 100
    columns = {
        "cell": ["a" * 4_000_000],
        "nested": [[{"content": text} for text in texts]],
        "list": pa.ListArray.from_arrays([0, 2_000_000], np.zeros(2_000_000, np.int32)),
        "nulls": pa.nulls(2_000_000, pa.int32()),
    }
    encoding = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"} if form == "delta" else {}
    path = tmp_path / "a.parquet"
    table = pa.table({"text": columns.get(form, texts)})
    pq.write_table(table, path, compression="zstd", write_statistics=False, max_rows_per_page=2**21, **encoding)
    with pytest.raises(UserError, match=r"a\.parquet has .* expands to .*1,000 times its size"):
        read_values(path)


def test_a_hub_dataset_with_uneven_columns_names_them(tmp_path, monkeypatch):
    files = [jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), jsonl(tmp_path / "b.jsonl", [{"text": "b", "topic": "c"}])]
    load_dataset = datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, **__: load_dataset("json", data_files=files, cache_dir=tmp_path)
    )
    with pytest.raises(UserError, match=r"owner/name do not load as one table.*topic.*hf download"):
        prepared("owner/name")


def test_a_gated_model_names_the_login_command(monkeypatch):
    def raise_gated_error(*_, **__):
        raise OSError("You are trying to access a gated repo.") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(PretrainedConfig, "get_config_dict", raise_gated_error)
    with pytest.raises(UserError, match=r"model\.name: owner/name is a gated model.*`hf auth login`"):
        load_config(ModelConfig(name="owner/name"))
