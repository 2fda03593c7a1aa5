"""CUDA graphs, imitated on the CPU: replays give the reference gradient, and a planted fault reaches no weight."""

import os

import exact
import numpy as np
import pretend
import pytest
import torch
from exact import build
from ranks import on_ranks
from sgd_reference import SIMILAR_RECORDS, assert_steps_match, build_sgd_trainer, double_gradients

from trainer import private
from trainer.engine import cuda_graphs
from trainer.engine.compiler import is_compilation_profitable
from trainer.engine.graph_sizes import choose_graph_sizes
from trainer.model import last_layer


@pytest.fixture(autouse=True)
def imitate_graphs(monkeypatch):
    pretend.use_graphs(monkeypatch)


def build_trainer(directory, model, data=SIMILAR_RECORDS, **settings):
    return build_sgd_trainer(directory, model, data, model__cuda_graphs=True, **settings)


@pytest.mark.parametrize(
    ("model_type", "lora", "kernel", "data"),
    [
        ("llama", False, "flash", SIMILAR_RECORDS),
        ("llama", True, "memory-efficient", exact.tree(5, 12)),
        ("gpt_oss", False, "flash", exact.tree(5, 12)),
        ("gemma2", True, "none", SIMILAR_RECORDS),
    ],
)
def test_every_micro_batch_replays_a_graph_with_the_reference_gradient(
    tmp_path, monkeypatch, model_type, lora, kernel, data
):
    pretend.use_kernels(monkeypatch, kernel)
    model = build(model_type, lora, tie_word_embeddings=True)
    trainer = build_trainer(tmp_path, model, data)
    assert_steps_match(trainer, model, data, 4)
    graphs = trainer.engine.graphs
    micro_batch_count = sum(trainer.engine.layout(trainer.draw(n), trainer.engine.plan).turns for n in range(1, 5))
    assert graphs.replay_count == len(graphs.sizes) + micro_batch_count


def test_graphs_pass_their_check_under_dropout(tmp_path):
    trainer = build_trainer(tmp_path, build("gpt2", resid_pdrop=0.3, attn_pdrop=0.3))
    trainer.train_step()
    assert trainer.engine.graphs


def test_a_model_that_synchronizes_trains_without_graphs(tmp_path, capsys):
    model = build(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0})
    assert_steps_match(build_trainer(tmp_path, model), model, SIMILAR_RECORDS, 2)
    assert capsys.readouterr().err.count("without graphs") == 1
    assert not pretend.Graph.replays


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_custom_hook_runs_in_every_pass(tmp_path, steps_before):
    model = build()
    trainer = build_trainer(tmp_path, model)
    trainer.update.peaks = [0.0]
    for _ in range(steps_before):
        trainer.train_step()
    for hooked in (model, trainer.model):
        hooked.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    expected = exact.reference(model, [SIMILAR_RECORDS[n] for n in trainer.order.indices(steps_before + 1)])
    exact.assert_matches((trainer.train_step(), exact.gradients(trainer.model)), expected)


def test_a_changed_adapter_scale_takes_effect(tmp_path):
    model = build(lora=True)
    trainer = build_trainer(tmp_path, model)
    trainer.update.peaks = [0.0]
    trainer.train_step()
    for changed in (model, trainer.model):
        changed.base_model.model.model.layers[0].mlp.up_proj.set_scale("default", 3.0)
    expected = exact.reference(model, [SIMILAR_RECORDS[n] for n in trainer.order.indices(2)])
    exact.assert_matches((trainer.train_step(), exact.gradients(trainer.model)), expected)


def replay_without_one_accumulation(graph, replay=pretend.Graph.replay):
    accumulations = [call for call in graph.calls if call[0] is torch.ops.aten.add_.Tensor]
    graph.calls = [call for call in graph.calls if not any(call is lost for lost in accumulations[3:4])]
    replay(graph)


def end_capture_with_error(graph, capture_end=pretend.Graph.capture_end):
    if pretend.Graph.captures == 8:
        raise RuntimeError("operation failed due to a previous error during capture")
    capture_end(graph)


FAULTS = {
    "stale input": (pretend.Graph, "replay", pretend.replay_without_embedding),
    "lost gradient": (pretend.Graph, "replay", replay_without_one_accumulation),
    "skipped eager call": (cuda_graphs._EagerCall, "run_backward", lambda *_: None),
    "invalidated capture": (pretend.Graph, "capture_end", end_capture_with_error),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_graph_disables_all_graphs(tmp_path, monkeypatch, capsys, fault):
    monkeypatch.setattr(*FAULTS[fault])
    assert_steps_match(build_trainer(tmp_path, build()), build(), SIMILAR_RECORDS, 2)
    assert capsys.readouterr().err.count("without graphs") == 1
    assert private.leave_graph_pool.called == (fault == "invalidated capture")


@pytest.mark.parametrize("is_faulty", [False, True])
def test_compiled_layers_replay_unless_they_fail_their_check(tmp_path, monkeypatch, capsys, is_faulty):
    torch._dynamo.reset()
    backend = double_gradients if is_faulty else torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(private, "compile_with_inductor", backend)
    monkeypatch.setattr(pretend.CaptureMode, "ignore_compile_internals", classmethod(lambda _: True))
    monkeypatch.setattr(last_layer, "trim", lambda *_: False)  # a trimmed last layer compiles separately
    model = build(lora=True)
    trainer = build_trainer(tmp_path, model, model__compile=True)
    assert_steps_match(trainer, model, SIMILAR_RECORDS, 2)
    assert trainer.engine.graphs
    assert capsys.readouterr().err.count("goes on") == is_faulty
    assert is_faulty or trainer.engine.compiler.compilations == 2  # one layer, and the loss


def train_on_rank(directory):
    has_graphs = []
    for sequence, key_heads, fault in ((2, 2, None), (2, 1, None), (1, 2, None), (1, 2, "lost gradient")):
        with pytest.MonkeyPatch.context() as monkeypatch:
            pretend.use_graphs(monkeypatch)
            if fault and os.environ["RANK"] == "1":
                monkeypatch.setattr(*FAULTS[fault])
            model = build(num_key_value_heads=key_heads)
            trainer = build_trainer(directory, model, exact.tree(5, 12), parallel__sequence=sequence)
            assert_steps_match(trainer, model, exact.tree(5, 12), 2)
            has_graphs.append(trainer.engine.graphs is not None)
    return has_graphs


def test_two_ranks_replay_graphs_and_disable_them_together(tmp_path):
    assert on_ranks(2, train_on_rank, tmp_path) == [[True, True, True, False]] * 2


@pytest.mark.parametrize("seed", range(10))
def test_graph_sizes_are_few_and_pad_the_sampled_steps_by_five_percent(seed):
    lengths = np.random.default_rng(seed).lognormal(np.log(350), 0.9, (2000, 8)).clip(16, 4096)
    token_counts = lengths.sum(1).astype(int)
    sizes = np.array(choose_graph_sizes(token_counts[:128].tolist(), None, int(token_counts.max())))
    padded = sizes[sizes.searchsorted(token_counts)]
    assert len(sizes) <= 16
    assert padded[:128].sum() <= 1.05 * token_counts[:128].sum()
    assert token_counts.sum() > 0.92 * padded.sum()  # steps that were not sampled pad a little more


def test_graph_sizes_cover_generated_lengths_without_wide_gaps():
    sizes = np.array(choose_graph_sizes([9000], 512, 9000))
    assert sizes[0] <= 768
    assert sizes[-1] >= 9000
    assert (sizes[1:] / sizes[:-1]).max() <= 1.5


@pytest.mark.parametrize(("steps_left", "expected"), [(100, False), (10_000, True)])
def test_auto_compiles_only_if_the_remaining_steps_repay_it(steps_left, expected):
    assert is_compilation_profitable(build().model.layers, [3.0, 0.1, 0.1, 0.1], steps_left) == expected
