"""The manual's examples run, and its reference matches the code."""

import importlib
import re
import shlex
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import tiny
from transformers import AutoModelForSequenceClassification

from trainer import Recipe
from trainer.commands.flags import Flags, settings
from trainer.commands.main import COMMANDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NAMES = [name for name, *_ in settings(Recipe())]


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def field_table():
    rows = ["| field | default | meaning |", "|---|---|---|"]
    for name, kind, value, text in settings(Recipe()):
        choices = [c for k in (kind, *get_args(kind)) if get_origin(k) is Literal for c in get_args(k)]
        listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." * (len(choices) > 1)
        default = "" if value in (None, ()) else f"`{list(value) if isinstance(value, tuple) else value}`"
        rows.append(f"| `{name}` | {default.lower()} | {text}{listed} |")
    return "\n".join(rows)


def test_the_field_reference_matches_the_dataclasses():
    _, _, section = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8").partition("## Fields\n\n")
    table, _, _ = section.partition("\n\n")
    assert table == field_table(), field_table()
    assert all(row.startswith("|") and row.endswith("|") for row in table.splitlines())
    assert all(text for *_, text in settings(Recipe()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_fields_exist(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = (page.parent / (target or page.name)).read_text(encoding="utf-8")
        titles = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"#+ (.*)", linked)}
        assert not anchor or anchor in titles
    sections = "|".join({name.partition(".")[0] for name in NAMES if "." in name})
    named = set(re.findall(rf"(?:`|--)((?:{sections})\.[a-z_.]*[a-z])(?=[` :=])", text))
    assert {name for name in named if not name.endswith(".py")} <= {*NAMES, "model.lora"}


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_a_page_is_listed_and_speaks_of_no_other_version(page):
    assert f"](docs/{page.name})" in PAGES[0].read_text(encoding="utf-8")
    assert not re.search(r"packtune \d+\.\d", page.read_text(encoding="utf-8"))


def test_the_commands_parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text("\n".join(block for page in PAGES for block in blocks(page, "yaml")))
    text = "\n".join(block for page in PAGES for block in blocks(page, "sh|bash")).replace("\\\n", " ")
    commands = re.findall(r"(?:^packtune |accelerate launch .*?\.py|torchrun .*?\.py)(.*)", text, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        flags = Flags(Recipe(), "", "")
        for option in ("--from", "--to", "--merge", "--json"):
            flags.parser.add_argument(option, nargs="?")
        flags.parse([word for word in shlex.split(command, comments=True) if word not in COMMANDS])


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    """On a tiny model under the real one's name. A page's examples share their names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["recipe.py"])
    tiny.save(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    tiny.model("bert", AutoModelForSequenceClassification).save_pretrained(tmp_path / "runs" / "intents" / "final")
    tiny.tokenizer().save_pretrained(tmp_path / "runs" / "intents" / "final")
    orders = (ROOT / "recipes" / "examples" / "orders.jsonl").read_text().splitlines(keepends=True)
    Path("chats.jsonl").write_text("".join(orders[:8]))
    names = {
        "__name__": "__main__",
        **{name: getattr(importlib.import_module("trainer"), name) for name in ("Trainer", "ModelConfig")},
    }
    for block in blocks(page, "python"):
        exec(block, names)
    trains = any(re.search(r"main\(|\.train\(\)", block) for block in blocks(page, "python"))
    assert bool(list(tmp_path.glob("runs/*/run.json"))) == trains
