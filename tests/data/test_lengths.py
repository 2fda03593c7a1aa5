"""What the length limit keeps, cuts and counts, and how records are held out."""

import random

import numpy as np
import pytest
import tiny
from prepared import EOS, config, jsonl, prepared, shown
from transformers import BloomConfig, GPT2Config

from trainer.errors import UserError


def ids(length, prompt=1):
    tokens = list(range(10, 10 + length))
    return {"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]}


def documents(seed):
    chance = random.Random(seed)
    return [" ".join(chance.choices(tiny.TEXT.split(), k=chance.randint(1, 40))) for _ in range(12)]


def test_the_default_is_the_longest_sample_up_to_the_context(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [ids(5), ids(40)])
    assert (prepared(path).max_length, prepared(path).counts.truncated) == (40, 0)
    assert prepared(path, model=BloomConfig()).max_length == 40
    assert prepared(path, model=config(16)).train.lengths.tolist() == [5, 16]
    assert prepared(path, model=config(16), max_length=64).max_length == 64
    with pytest.raises(UserError, match="16 positions"):
        prepared(path, model=GPT2Config(n_positions=16), max_length=64)


@pytest.mark.parametrize(
    ("overlong", "lengths", "truncated", "dropped", "cut"),
    [(None, [8, 8], 1, 1, 16), ("drop", [8], 0, 2, 24), ("split", [8, 8, 4, 4], 0, 0, 8)],
)
def test_overlong(tmp_path, overlong, lengths, truncated, dropped, cut):
    data = prepared(jsonl(tmp_path / "a.jsonl", [ids(8), ids(12), ids(12, prompt=9)]), max_length=8, overlong=overlong)
    counts = data.counts
    assert data.train.lengths.tolist() == lengths and data.train.groups.tolist() == list(range(len(lengths)))
    assert (counts.records, counts.truncated, counts.dropped, counts.cut_tokens) == (3, truncated, dropped, cut)
    assert counts.tokens + counts.cut_tokens == 32
    assert "a.jsonl:2" in data.summary() and f"{cut} tokens lost" in data.summary()


def test_overlong_errors(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [ids(12, prompt=9)])
    with pytest.raises(UserError, match=r"a\.jsonl:1: .*12 tokens"):
        prepared(path, max_length=8, overlong="error")
    with pytest.raises(UserError, match=r"no record is left.*batch\.max_length"):
        prepared(path, max_length=8)


@pytest.mark.parametrize("mode", ["pack", "blocks"])
@pytest.mark.parametrize("limit", [3, 4, 7, 16, 50, 500])
def test_plain_text_loses_no_token(tmp_path, mode, limit):
    texts, tokenizer = documents(limit), tiny.tokenizer()
    data = prepared(jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts]), max_length=limit, mode=mode)
    expected = tokenizer("".join(text + EOS for text in texts))["input_ids"]
    assert np.concatenate([sample.input_ids for sample in data.train]).tolist() == expected
    assert data.train.lengths.max() <= limit and (data.train.target_counts == data.train.lengths - 1).all()
    assert (data.counts.truncated, data.counts.dropped, data.counts.cut_tokens) == (0, 0, 0)
    if mode == "blocks":
        assert len(data.train) == -(-len(expected) // limit) and (data.train.lengths[:-2] == limit).all()
    else:
        assert all(EOS not in text.removesuffix(EOS) for text, _ in shown(data.train))


def test_blocks_refuse_answers(tmp_path):
    with pytest.raises(UserError, match=r"a\.jsonl:1: .*plain text"):
        prepared(jsonl(tmp_path / "a.jsonl", [{"question": "Q", "answer": "A"}]), mode="blocks")


def test_a_pair_is_truncated_or_dropped_together(tmp_path):
    long = " z" * 20
    records = [
        {"prompt": "Q", "chosen": " A", "rejected": long},
        {"prompt": long, "chosen": " A", "rejected": " B"},
        {"prompt": "Q", "chosen": long + " A", "rejected": long + " B"},
        {"prompt": "Q", "chosen": " A", "rejected": " B"},
    ]
    path = jsonl(tmp_path / "a.jsonl", records)
    for overlong, lines in ((None, "1144"), ("drop", "44")):
        data = prepared(path, task="dpo", max_length=10, overlong=overlong)
        assert "".join(sample.source[-1] for sample in data.train) == lines


def test_a_fraction_of_each_sources_records_is_held_out(tmp_path):
    paths = [jsonl(tmp_path / f"{n}.jsonl", [{"text": f"{n} {i} " * 9} for i in range(n)]) for n in (20, 3)]

    def places(samples):
        return {sample.source for sample in samples}

    data = prepared(paths, eval_fraction=0.1, max_length=8)
    held = [places(data.evals[path]) for path in paths]
    assert list(map(len, held)) == [2, 1] and data.counts.records == len(places(data.train)) == 20
    assert not places(data.train) & set.union(*held)
    assert places(prepared(paths[0], eval_fraction=0.1).evals[paths[0]]) == held[0]
    assert places(prepared(paths[0], eval_fraction=0.1, seed=1).evals[paths[0]]) != held[0]


def test_evaluation_data_needs_no_training_data(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [ids(5), ids(7)])
    data = prepared(eval_path=path)
    assert (len(data.train), data.evals[path].lengths.tolist(), data.max_length) == (0, [5, 7], 7)
    assert data.summary().startswith("Evaluation data")
