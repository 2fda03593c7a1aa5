"""With pictures too, a step's gradient is that of each sample alone through the stock model and its processor."""

import threading
from collections import Counter

import exact
import numpy as np
import pretend
import pytest
import seeing
import torch
from ranks import on_ranks

from trainer import Trainer, UserError, private
from trainer.commands.verify import verify
from trainer.data.pictures.processor import Processor
from trainer.model.vision import features
from trainer.model.vision.inputs import Vision
from trainer.model.vision.probe import Trial
from trainer.model.vision.tower import Tower

TOLERANCE = 3e-5
# Positions of three axes and features in several layers; two-way attention with windows; tiles.
KINDS = ["qwen3_vl", "gemma3", "smolvlm"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    return {name: seeing.save(name, folder / name) for name in seeing.INSTALLED}


@pytest.fixture
def encoded(monkeypatch):
    """The files of the pictures that go through a tower, call by call."""
    calls = []
    encode = Tower.__call__

    def noting(tower, pictures, inputs):
        if pictures[0].path:
            calls.append([picture.path.rpartition("/")[2] for picture in pictures])
        return encode(tower, pictures, inputs)

    monkeypatch.setattr(Tower, "__call__", noting)
    return calls


@pytest.mark.parametrize("name", seeing.INSTALLED)
def test_a_packed_step_with_shared_prefixes_matches(tmp_path, sources, name):
    data = seeing.records(tmp_path)
    found = seeing.step(tmp_path, sources[name], data, batch__tokens_per_device=2000)
    assert found[0]["packed"]
    assert found[0]["computed_tokens"] < found[0]["tokens"]
    exact.assert_matches(found, seeing.reference(sources[name], tmp_path, data), TOLERANCE)


@pytest.mark.parametrize("name", [*KINDS, "gemma4_moe"])
def test_trained_towers_match_over_several_micro_batches(tmp_path, sources, name, monkeypatch):
    monkeypatch.setitem(features.TOGETHER, "cpu", 1000)  # as on a GPU
    data = seeing.records(tmp_path)
    settings = {"model__train_towers": True, "model__activation_checkpointing": True, "batch__tokens_per_device": 1}
    found = seeing.step(tmp_path, sources[name], data, **settings)
    assert found[0]["packed"]
    exact.assert_matches(found, seeing.reference(sources[name], tmp_path, data, towers=True), TOLERANCE)


@pytest.mark.parametrize("seed", range(4))
def test_any_layout_of_any_conversations_matches(tmp_path, sources, seed):
    random = np.random.default_rng(seed)
    names = [seeing.draw(tmp_path, f"{n}.png", random.choice([40, 64, 130], 2).tolist()) for n in range(3)]
    words = ["<image>", "<image>", " one", " What is the sum of one and two and three? "]
    data = []
    for _ in range(6):
        questions = ["".join(random.choice(words, random.integers(1, 4))) for _ in range(random.integers(1, 3))]
        images = random.choice(names, "".join(questions).count("<image>")).tolist()
        data.append({"messages": seeing.turns(*(t for q in questions for t in (q, "It is"))), "images": images})
    source = sources[["gemma4_moe", "qwen3_5"][seed % 2]]
    mode = ["pack", "pack", "pad_to_max", "pad_to_longest"][seed]
    found = seeing.step(
        tmp_path, source, data, batch__mode=mode, batch__tokens_per_device=int(random.integers(900)) + 1
    )
    exact.assert_matches(found, seeing.reference(source, tmp_path, data), TOLERANCE)


def steps(folder, cases, data):
    return [seeing.step(folder, source, data, **settings) for source, settings in cases]


def assert_ranks_match(folder, ranks, cases):
    data = seeing.records(folder)
    found = on_ranks(ranks, steps, folder, cases, data)[0]
    for result, (source, settings) in zip(found, cases, strict=True):
        expected = seeing.reference(source, folder, data, towers=settings.get("model__train_towers"))
        exact.assert_matches(result, expected, TOLERANCE)


def test_two_ranks_match(tmp_path, sources):
    cases = [(source, {"parallel__sequence": 2}) for source in sources.values()]
    cases += [
        (sources["gemma3"], {"parallel__sequence": 2, "model__train_towers": True}),
        (sources["qwen3_vl"], {"model__train_towers": True}),
        (sources["qwen3_vl"], {"parallel__sharding": "fsdp", "model__train_towers": True}),
        (sources["smolvlm"], {"parallel__sharding": "fsdp", "batch__tokens_per_device": 1}),
    ]
    assert_ranks_match(tmp_path, 2, cases)


def test_ranks_that_gather_keys_match(tmp_path, sources):
    """Three ranks cannot share two key heads, so each keeps its own queries, in two pieces."""
    assert_ranks_match(tmp_path, 3, [(sources[name], {"parallel__sequence": 3}) for name in ("gemma3", "gemma4_moe")])


@pytest.mark.parametrize(
    ("name", "owner", "method", "wrong"),
    [
        ("qwen3_vl", Vision, "_positions", lambda _, sample: torch.arange(len(sample)).expand(3, -1)),
        ("gemma3", Trial, "two_way", lambda *_: ()),
        ("gemma4_moe", Trial, "_mask", lambda trial, *_: torch.ones(1, 1, dtype=torch.bool)),
        ("smolvlm", Tower, "output", lambda *_: None),
    ],
)
def test_a_model_that_fails_the_probe_trains_on_the_plain_path(
    tmp_path, sources, monkeypatch, capsys, name, owner, method, wrong
):
    monkeypatch.setattr(owner, method, wrong)
    data = seeing.records(tmp_path)
    found = seeing.step(tmp_path, sources[name], data)
    assert not found[0]["packed"] and "plain path" in capsys.readouterr().err
    exact.assert_matches(found, seeing.reference(sources[name], tmp_path, data), TOLERANCE)


def test_samples_share_up_to_a_picture_that_differs_and_through_one_that_does_not(tmp_path, sources):
    first, other, _, same, *_ = seeing.records(tmp_path)
    shared = []
    for pair in ([first, other], [first, same]):
        trainer = seeing.ready(tmp_path, sources["qwen3_vl"], pair)
        metrics = trainer.train_step()
        shared.append(metrics["tokens"] - metrics["computed_tokens"])
    (picture,) = trainer.data.train[0].pictures
    assert shared[0] == picture.start and shared[1] > picture.end


@pytest.mark.parametrize(("gib", "times"), [(1.0, 1), (0.0, 3)])
def test_a_picture_is_encoded_once_a_step_and_once_in_all_if_it_is_cached(tmp_path, sources, encoded, gib, times):
    settings = {"train__epochs": 3, "batch__tokens_per_device": 1, "model__picture_cache_gib": gib}
    trainer = seeing.ready(tmp_path, sources["smolvlm"], seeing.records(tmp_path), **settings)
    losses = [trainer.train_step()["loss"] for _ in range(3)]
    assert Counter(name for call in encoded for name in call) == dict.fromkeys(
        ["wide.png", "other.png", "tall.png"], times
    )
    assert losses == pytest.approx([losses[0]] * 3)


def test_the_cache_keeps_what_fits(tmp_path, sources, encoded):
    one_picture = 4 * 64 * 4 / 2**30  # placeholders, width, fp32
    settings = {"train__epochs": 2, "model__picture_cache_gib": 1.5 * one_picture}
    trainer = seeing.ready(tmp_path, sources["gemma3"], seeing.records(tmp_path), **settings)
    for _ in range(2):
        trainer.train_step()
    assert sorted(Counter(name for call in encoded for name in call).values()) == [1, 2, 2]


def test_pictures_share_a_call_of_the_tower_where_that_gains(tmp_path, sources, encoded, monkeypatch):
    monkeypatch.setitem(features.TOGETHER, "cpu", 1000)
    data = seeing.records(tmp_path)
    found = seeing.step(tmp_path, sources["qwen3_vl"], data, batch__tokens_per_device=2000)
    assert [len(call) for call in encoded] == [3]
    exact.assert_matches(found, seeing.reference(sources["qwen3_vl"], tmp_path, data), TOLERANCE)


def test_the_following_step_s_pictures_are_decoded_during_this_one(tmp_path, sources, monkeypatch):
    decoded = threading.Semaphore(0)
    process = Processor.pixel_inputs

    def noting(processor, rows):
        if rows[0][0].path and threading.current_thread() is not threading.main_thread():
            decoded.release()
        return process(processor, rows)

    class Waiting(Trainer):
        def token_loss(self, logits, targets):
            assert decoded.acquire(timeout=20) and decoded.acquire(timeout=20)
            return super().token_loss(logits, targets)

    monkeypatch.setattr(Processor, "pixel_inputs", noting)
    data = seeing.records(tmp_path)[:2]
    assert seeing.ready(tmp_path, sources["gemma3"], data, Waiting, batch__samples_per_step=1).train_step()["loss"] > 0


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("towers", [False, True])
def test_verify_passes_with_adapters_in_half_precision(tmp_path, sources, name, towers):
    settings = {"model__lora__rank": 4, "model__precision": "bf16", "model__train_towers": towers}
    trainer = Trainer(seeing.recipe(tmp_path, sources[name], seeing.records(tmp_path), **settings))
    assert verify(trainer) and trainer.engine.network.packed
    trained = [path for path, parameter in trainer.model.named_parameters() if parameter.requires_grad]
    assert any("vis" in path for path in trained) == towers


@pytest.mark.parametrize(("kernel", "compiled"), [("flash", True), ("memory-efficient", False), ("flex", False)])
def test_the_gpu_s_kernels_keep_two_way_attention(tmp_path, sources, monkeypatch, capsys, kernel, compiled):
    monkeypatch.setattr(private, "compile_with_inductor", lambda graph, _: graph.forward)
    pretend.use_kernels(monkeypatch, kernel)
    pretend.use_graphs(monkeypatch)
    data = seeing.records(tmp_path)
    trainer = seeing.ready(tmp_path, sources["gemma3"], data, model__compile=compiled, batch__tokens_per_device=2000)
    found = trainer.train_step(), exact.gradients(trainer.model)
    assert {choice.kernel for choice in trainer.engine.network.attention_choices} == {kernel}
    assert "goes on" not in capsys.readouterr().err
    exact.assert_matches(found, seeing.reference(sources["gemma3"], tmp_path, data), TOLERANCE)


def test_towers_do_not_train_without_pictures(tmp_path, sources):
    with pytest.raises(UserError, match="no pictures"):
        seeing.ready(tmp_path, sources["gemma3"], exact.records(), model__train_towers=True)


@pytest.mark.parametrize(("name", "towers"), [("gemma3", True), ("qwen3_5", False), ("qwen3_vl", True)])
def test_micro_batches_with_images_replay_graphs(tmp_path, sources, monkeypatch, name, towers):
    pretend.use_graphs(monkeypatch)
    data = seeing.records(tmp_path)
    trainer = seeing.ready(tmp_path, sources[name], data, model__train_towers=towers, model__cuda_graphs=True)
    actual = trainer.train_step(), exact.gradients(trainer.model)
    exact.assert_matches(actual, seeing.reference(sources[name], tmp_path, data, towers), TOLERANCE)
    assert trainer.engine.graphs.replay_count > len(trainer.engine.graphs.pairs)
