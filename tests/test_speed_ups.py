"""Compiled layers, on the CPU: they are right, and a planted fault never reaches the weights."""

import os
import shutil

import exact
import pretend
import pytest
import torch
from exact import assert_matches, build, records, reference
from ranks import on_ranks
from sgd_reference import SIMILAR_RECORDS, Doubled, assert_steps_match, build_sgd_trainer, double_gradients

from trainer import private
from trainer.model import last_layer


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def ready(folder, model, data, **settings):
    return build_sgd_trainer(folder, model, data, model__compile=True, **settings)


def wrong_for_shared_prefixes(graph, inputs):
    gathers = any("segments" in node.name and "gather" in node.name for node in graph.graph.nodes)
    return double_gradients(graph, inputs) if gathers else graph.forward


def no_compiler(graph, inputs):
    raise RuntimeError("no compiler")


def fails_when_run(graph, inputs):
    return lambda *tensors: no_compiler(graph, inputs)


def compiling_given_up(folder, backend, data=SIMILAR_RECORDS, ranks=("0",), **settings):
    torch._dynamo.reset()
    with pytest.MonkeyPatch.context() as monkeypatch:
        pretend.use_flash(monkeypatch)
        faulty = os.environ.get("RANK", "0") in ranks
        monkeypatch.setattr(private, "compile_with_inductor", backend if faulty else lambda graph, _: graph.forward)
        model = build(num_hidden_layers=1)
        trainer = ready(folder, model, data, **settings)
        assert_steps_match(trainer, model, data, 2)
        return trainer.engine.compiler is None


@pytest.mark.parametrize("backend", [double_gradients, no_compiler, fails_when_run])
def test_bad_compiled_code_is_given_up(tmp_path, capsys, backend):
    assert compiling_given_up(tmp_path, backend)
    assert capsys.readouterr().err.count("goes on uncompiled") == 1


def test_code_that_is_compiled_later_is_checked_too(tmp_path, capsys):
    """The step's first micro-batch shares nothing, and its second does."""
    alone = {"input_ids": [0] * 69, "labels": [0] * 69}
    alike = [{"input_ids": [*range(1, 31), n], "labels": [-100] * 30 + [n]} for n in range(5)]
    assert compiling_given_up(tmp_path, wrong_for_shared_prefixes, [alone, *alike])
    assert "changed the gradient of" in capsys.readouterr().err


def test_a_new_adapter_s_idle_half_is_checked_and_left_as_it_was(tmp_path, monkeypatch, capsys):
    def wrong_for_the_first_half(graph, inputs):
        halves = ["lora_a" in node.name.lower() for node in graph.graph.find_nodes(op="placeholder")]
        return lambda *tensors: graph(
            *(Doubled.apply(t) if half else t for t, half in zip(tensors, halves, strict=True))
        )

    pretend.use_flash(monkeypatch)
    monkeypatch.setattr(private, "compile_with_inductor", wrong_for_the_first_half)
    trainer = exact.ready(
        tmp_path, build(num_hidden_layers=1), SIMILAR_RECORDS, model__lora__rank=4, model__compile=True
    )
    trainer.train_step()
    assert "lora_A" in capsys.readouterr().err
    assert not any(parameter.any() for name, parameter in trainer.model.named_parameters() if "lora_B" in name)


def faults_on_the_last_rank(folder):
    layouts = ({}, {"parallel__sequence": 2})
    return [compiling_given_up(folder, double_gradients, ranks=("1",), **layout) for layout in layouts]


def test_all_ranks_step_back_together(tmp_path):
    assert on_ranks(2, faults_on_the_last_rank, tmp_path) == [[True] * 2] * 2


@pytest.mark.parametrize(("lora", "fp8"), [(False, False), (True, False), (True, True)])
def test_layers_trace_whole_and_once_for_all_shapes(tmp_path, monkeypatch, capsys, lora, fp8):
    pretend.use_flash(monkeypatch)
    monkeypatch.setattr(private, "compile_with_inductor", torch._dynamo.lookup_backend("aot_eager"))
    if lora:  # tracing the trimmed last layer takes as long again
        monkeypatch.setattr(last_layer, "trim", lambda *_: False)
    model, data = build(lora=lora, num_hidden_layers=4), records([20, 31, 12, 45, 17, 26, 50, 9, 33])
    settings = {"model__compile": True, "batch__samples_per_step": 3, "model__activation_checkpointing": True}
    settings |= {"model__precision": "fp8", "model__lora__rank": 4} if fp8 else {}
    trainer = exact.ready(tmp_path, model, data, exact.Smoothed, **settings)
    for step in (1, 2, 3):
        expected = reference(model, [data[n] for n in trainer.order.indices(step)], exact.smoothed)
        assert_matches((trainer.train_step(), exact.gradients(trainer.model)), expected, 0.6 if fp8 else 1e-5)
    assert "goes on" not in capsys.readouterr().err
    assert trainer.engine.compiler.compilations == (2 if lora else 3)  # a layer, the loss, and a trimmed last layer


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler on the CPU")
def test_inductor_keeps_no_gathered_keys_and_draws_the_same_dropout(tmp_path, monkeypatch, capsys):
    pretend.use_flash(monkeypatch)
    data = [{"input_ids": [*range(100), n], "labels": [*range(100), n]} for n in range(100, 108)]
    model = build(num_hidden_layers=1, lora=True)
    trainer = exact.ready(tmp_path, model, data, model__compile=True)
    trainer.model.base_model.model.model.layers[0].mlp.act_fn = torch.nn.Dropout(0.5)
    trainer.train_step()
    assert "goes on" not in capsys.readouterr().err and trainer.engine.compiler.compilations

    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda t: t):
        trainer.engine.forward_backward(trainer.steps.draw(1))
    assert any(108 in shape for shape in kept) and not any(808 in shape and len(shape) > 1 for shape in kept)
