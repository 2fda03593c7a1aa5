"""The cache always gives what an uncached run would, and one process writes it."""

import datetime
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import datasets
import pytest
import tiny
from prepared import END, assistant, jsonl, prepared, recipe, shown, user
from tokenizers import normalizers

from trainer.batch import Sample
from trainer.data.build import Builder
from trainer.data.render.renderer import Renderer
from trainer.data.store import cache
from trainer.errors import UserError

CHAT = {"messages": [user("Hello"), assistant("One"), user("two"), assistant("three four five")]}


def contents(data):
    return [(sample.input_ids.tolist(), sample.labels.tolist()) for sample in data.train]


def lower_casing():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


def test_a_second_run_reads_the_cache(tmp_path, monkeypatch):
    path, tokenizer = jsonl(tmp_path / "a.jsonl", [CHAT]), tiny.tokenizer()
    first = prepared(path, tokenizer)
    monkeypatch.delattr(Builder, "build")
    tokenizer("Hello", truncation=True, max_length=2)
    again = prepared(path, tokenizer, mode="pad_to_max", samples_per_step=3, seed=5)
    assert (contents(again), again.summary(), again.stop_tokens) == (
        contents(first),
        first.summary(),
        first.stop_tokens,
    )


@pytest.mark.parametrize(
    ("record", "change"),
    [
        (CHAT, {"tokenizer": lower_casing()}),
        (CHAT, {"tokenizer": tiny.tokenizer("Chat\n" + tiny.CHATML)}),
        (CHAT, {"train_on": "last"}),
        (CHAT, {"max_length": 24}),
        (CHAT | {"text": "one"}, {"columns": {"text": "text"}}),
        ({"text": "one two"}, {"mode": "blocks"}),
        (CHAT, {"content": {"messages": [user("Hello"), assistant("Six"), *CHAT["messages"][2:]]}}),
    ],
)
def test_a_change_under_the_same_path_gives_the_uncached_result(tmp_path, monkeypatch, record, change):
    path, change = jsonl(tmp_path / "a.jsonl", [record] * 2), dict(change)
    before, written = prepared(path), os.stat(path)
    jsonl(Path(path), [change.pop("content", record)] * 2)
    os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns))
    after = prepared(path, **change)
    monkeypatch.setenv("PACKTUNE_CACHE", str(tmp_path / "empty"))
    assert contents(before) != contents(after) == contents(prepared(path, **change))
    assert before.digests != after.digests


def test_a_dataset_is_known_by_its_content():
    whole = datasets.Dataset.from_list([{"question": "Q", "answer": answer} for answer in "AB"])
    for row, answer in enumerate("AB"):
        dataset = whole.select([row], new_fingerprint="same")
        assert shown(prepared(train_dataset=dataset).train)[0][1] == [answer + END]


def test_digests_follow_the_tokens_not_the_file(tmp_path):
    first, second = jsonl(tmp_path / "a.jsonl", [CHAT]), jsonl(tmp_path / "b.json", [CHAT | {"id": 1}])
    digests = prepared([first, second]).digests
    assert digests[first] == digests[second] == prepared(second, mode="pad_to_longest").digests[second]


def test_a_template_with_the_date_is_rendered_anew_but_can_resume(tmp_path, monkeypatch):
    path, tokenizer = jsonl(tmp_path / "a.jsonl", [CHAT]), tiny.tokenizer("{{ strftime_now('%Y') }}" + tiny.CHATML)
    today = prepared(path, tokenizer)

    class Later(datetime.date):
        @classmethod
        def today(cls):
            return cls(2999, 1, 1)

    monkeypatch.setattr(datetime, "date", Later)
    later = prepared(path, tokenizer)
    assert shown(later.train)[0][0].startswith("2999") and later.digests == today.digests


def test_an_overridden_render_is_never_stale(tmp_path):
    path, base, state = jsonl(tmp_path / "a.jsonl", [{"word": "one"}]), Renderer(recipe(), tiny.tokenizer()), {}

    def render(record):
        return base({"question": record["word"], "answer": state["answer"]})

    for state["answer"] in "AB":
        data = prepared(path, render=render)
        assert shown(data.train)[0][1] == [state["answer"] + END] and data.stop_tokens == [2]


def test_what_render_may_return(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"n": n} for n in range(4)])
    results = [Sample([5, 6], [-100, 6]), {"input_ids": [7, 8]}, [{"input_ids": [3, 4], "labels": [-100, 9]}] * 2, []]
    data = prepared(path, render=lambda record: results[record["n"]])
    assert contents(data) == [([5, 6], [-100, 6]), ([7, 8], [7, 8]), ([3, 4], [-100, 9]), ([3, 4], [-100, 9])]
    assert data.train.groups.tolist() == [0, 1, 2, 2] and data.counts.dropped == 1
    for result, problem in (
        ("text", "returned 'text'"),
        (Sample([5, 6], [6]), "unshifted"),
        (Sample([1, 999], [1, 2]), "999"),
    ):
        with pytest.raises(UserError, match=rf"a\.jsonl:1: .*{problem}"):
            prepared(path, render=lambda record, result=result: result)


def test_a_failed_write_leaves_nothing_and_others_wait_for_a_slow_one():
    def failing(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), cache.cached("key", True, failing):
        pass
    writes, seen = [], []

    def slow(folder):
        writes.append(folder)
        time.sleep(0.3)
        (folder / "whole").touch()

    def rank():
        with cache.cached("key", True, slow) as folder:
            seen.append([path.name for path in folder.glob("[hw]*")])

    ranks = [threading.Thread(target=rank) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, ranks))
    assert len(writes) == 1 and seen == [["whole"]] * 3


RANK = """
import os, sys
from trainer.data.store.cache import cached
with cached("key", False, lambda folder: (folder / "writer").write_text(str(os.getpid()))) as folder:
    print((folder / "writer").read_text(), flush=True)
sys.stdin.read()
"""


def test_what_cannot_be_reused_is_shared_by_one_launch_only():
    environment = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(cache.__file__).parents[3]}
    for killed in (True, False):
        ranks = [subprocess.Popen([sys.executable, "-c", RANK], env=environment, **pipes) for _ in range(2)]
        writers = {int(rank.stdout.readline()) for rank in ranks}
        for rank in ranks:
            if killed:
                rank.kill()
            rank.communicate()
        assert len(writers) == 1 and writers <= {rank.pid for rank in ranks}
    assert not any(path.is_dir() for path in Path(os.environ["PACKTUNE_CACHE"]).iterdir())


def test_an_unusable_cache_folder_is_named(tmp_path, monkeypatch):
    path = jsonl(tmp_path / "a.jsonl", [CHAT])
    monkeypatch.setenv("PACKTUNE_CACHE", path)
    with pytest.raises(UserError, match="PACKTUNE_CACHE"):
        prepared(path)


def entries():
    return [path for path in Path(os.environ["PACKTUNE_CACHE"]).iterdir() if path.is_dir()]


@pytest.mark.parametrize("damage", [lambda data: bytes(len(data)), lambda data: data[: len(data) // 2], None])
def test_a_damaged_entry_is_prepared_again(tmp_path, damage):
    path, tokenizer = jsonl(tmp_path / "a.jsonl", [CHAT | {"weight": 2}] * 2), tiny.tokenizer()
    expected = contents(prepared(path, tokenizer))
    for file in [file for file in entries()[0].rglob("*") if file.is_file()]:
        whole = file.read_bytes()
        file.unlink()
        if damage:
            file.write_bytes(damage(whole))
        assert contents(prepared(path, tokenizer)) == expected and file.read_bytes() == whole


def test_the_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKTUNE_CACHE", str(tmp_path / "cache"))
    prepared(jsonl(tmp_path / "a.jsonl", [CHAT]))
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "cache", *(tmp_path / "cache").rglob("*")])


def test_the_cache_forgets_what_was_used_longest_ago(tmp_path, monkeypatch):
    paths = [jsonl(tmp_path / f"{name}.jsonl", [CHAT]) for name in "abc"]
    first = prepared(paths[0])
    (oldest,) = entries()
    size = sum(file.stat().st_size for file in oldest.rglob("*") if file.is_file())
    monkeypatch.setenv("PACKTUNE_CACHE_GIB", str(2.5 * size / 2**30))
    second = prepared(paths[1])
    (unused,) = set(entries()) - {oldest}
    foreign = oldest.with_name("0" * 32)
    foreign.mkdir()
    for age, entry in enumerate((foreign, oldest, unused)):
        os.utime(entry, (age, age))
    prepared(paths[0])
    prepared(paths[2])
    assert len(entries()) == 3 and oldest.exists() and foreign.exists() and not unused.exists()
    assert contents(second) == contents(first)  # a run that has it open reads on
