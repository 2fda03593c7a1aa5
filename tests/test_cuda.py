"""The CUDA kernels against the fp32 reference. These skip without a GPU."""

import exact
import pytest
import seeing
import tiny
import torch
from exact import assert_matches, build, records, reference
from ranks import on_ranks
from test_generate import FAMILIES, prompts
from test_verify import verified

from trainer.commands.verify import verify
from trainer.engine.memory import Plan
from trainer.generate.local import LocalSampler
from trainer.generate.sampler import Request

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

WIDE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.03, "max_position_embeddings": 16384}
BF16 = 0.06


@pytest.mark.parametrize("mode", ["pack", "pad_to_max", "pad_to_longest"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral", "gemma2", "gpt2", "mixtral", "bloom"])
def test_fp32(tmp_path, kind, mode):
    model = build(kind)
    assert_matches(
        exact.step(tmp_path, model, records(), batch__mode=mode, model__precision="fp32"),
        reference(model, records()),
        1e-4,
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("data", [records(), exact.tree(0)], ids=["apart", "shared"])
@pytest.mark.parametrize(("kind", "lora"), [("llama", False), ("llama", True), ("mistral", False), ("gpt2", False)])
def test_the_variable_length_kernels(tmp_path, kind, lora, data, precision):
    model = build(kind, lora, **WIDE)
    trainer = exact.ready(tmp_path, model, data, model__precision=precision)
    assert trainer.engine.passes.findings.fused
    assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(model, data), BF16)


@pytest.mark.parametrize("data", [records(), exact.tree(0)], ids=["apart", "shared"])
@pytest.mark.parametrize(
    ("kind", "head_size", "kernel"),
    [("gpt_oss", 64, "flash"), ("gemma2", 64, "flex"), ("llama", 512, "memory-efficient")],
)
def test_sinks_caps_and_wide_heads(tmp_path, kind, head_size, kernel, data):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or newer")
    model = build(kind, **WIDE, head_dim=head_size)
    trainer = exact.ready(tmp_path, model, data)
    assert {choice.kernel for choice in trainer.engine.network.attention_choices} == {kernel}
    tolerance = 0.3 if kind == "gpt_oss" else BF16  # rounding tips the choice of experts
    assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(model, data), tolerance)


@pytest.mark.parametrize("synchronize", [lambda states: states.sum().item(), lambda _: torch.cuda.synchronize()])
def test_a_failed_capture_leaves_the_device_usable(tmp_path, capsys, synchronize):
    model, data = build(**WIDE, attention_dropout=1e-9).bfloat16(), records([20] * 6)
    trainer = exact.ready(tmp_path, model, data, model__cuda_graphs=True, train__max_steps=4)
    norm = trainer.model.model.norm
    norm.forward = lambda states: [synchronize(states), type(norm).forward(norm, states)][1]
    for _ in range(4):
        assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(model.float(), data), BF16)
    assert capsys.readouterr().err.count("without graphs") == 1


@pytest.mark.parametrize(("lora", "graphs"), [(False, False), (True, False), (True, True)])
def test_the_host_waits_only_once_the_optimizer_is_queued(tmp_path, lora, graphs):
    model = build(lora=lora, **WIDE).bfloat16()
    trainer = exact.ready(tmp_path, model, exact.tree(0), train__max_steps=3, model__cuda_graphs=graphs)
    trainer.train_step()
    trainer.optimizer.register_step_post_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert trainer.train_step()["grad_norm"] > 0
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_long_segment(tmp_path):
    model, data = build(**WIDE), records([9000, 40])
    assert_matches(exact.step(tmp_path, model, data), reference(model.cuda(), data), BF16)


def assert_steps_match(directory, model, data, tolerance, **settings):
    layout = {"batch__samples_per_step": 6, "batch__tokens_per_device": 140, "train__max_steps": 6}
    trainer = exact.ready(directory, model, data, **layout | settings)
    for step in range(1, 7):
        expected = reference(model.float(), [data[n] for n in trainer.order.indices(step)])
        assert_matches((trainer.train_step(), exact.gradients(trainer.model)), expected, tolerance)
    return trainer.engine


@pytest.mark.parametrize(("lora", "graphs"), [(False, True), (True, True), (True, False)])
def test_compiled_layers_match_the_reference(tmp_path, capsys, lora, graphs):
    model = build(lora=lora, **WIDE).bfloat16()
    engine = assert_steps_match(
        tmp_path, model, exact.tree(5, 12), BF16, model__compile=True, model__cuda_graphs=graphs
    )
    assert bool(engine.graphs) == graphs
    assert "goes on" not in capsys.readouterr().err


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", BF16), ("fp16", BF16)])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "lfm2"])
def test_replayed_graphs_match_the_reference(tmp_path, capsys, kind, precision, tolerance):
    model = build(kind, lora=kind == "llama", **WIDE)
    settings = {"model__precision": precision, "model__cuda_graphs": True, "model__compile": False}
    assert assert_steps_match(tmp_path, model, exact.tree(5, 12), tolerance, **settings).graphs
    assert "without graphs" not in capsys.readouterr().err


def test_training_graphs_outlive_the_graphs_of_a_generation(tmp_path):
    model = build(**WIDE)
    trainer = exact.ready(tmp_path, model, records(), model__cuda_graphs=True, train__max_steps=2)
    trainer.train_step()
    trainer.sampler([Request(prompt, 16) for prompt in prompts(20)])
    torch.cuda.empty_cache()
    assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(model, records()), BF16)
    assert trainer.engine.graphs


def test_graphs_draw_the_eager_dropout_masks(tmp_path):
    model = build("gpt2", **WIDE, resid_pdrop=0.3, attn_pdrop=0.3)
    trainer = exact.ready(tmp_path, model, records(), model__cuda_graphs=True)
    trainer.train_step()
    assert trainer.engine.graphs


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss", "lfm2", "gpt2"])
def test_generation_follows_the_stock_model(tmp_path, capsys, kind, precision):
    """In bf16, rounding can tip a choice, so each token need only be near the stock model's best."""
    model = build(kind, **FAMILIES[kind] | WIDE | {"head_dim": 64})
    trainer = exact.ready(tmp_path, model, records(), model__precision=precision)
    sampler = LocalSampler(trainer.engine, [])
    requests = [Request(prompt, 14 + index % 5) for index, prompt in enumerate(prompts(30) * 40)]
    stock = exact.stock(model)
    for request, answer in list(zip(requests, sampler(requests), strict=True))[::23]:
        logits = stock(torch.tensor([[*request.prompt, *answer.tokens]])).logits[0, len(request.prompt) - 1 : -1]
        regrets = logits.amax(1) - logits[range(len(logits)), answer.tokens]
        assert regrets.max() <= (1e-4 if precision == "fp32" else 0.3 * logits.std())
    # Outside bf16, torch's grouped matmul for experts synchronizes.
    assert "generation goes on" not in capsys.readouterr().err or (kind, precision) == ("gpt_oss", "fp32")


def test_a_sampled_completion_does_not_depend_on_its_batch(tmp_path):
    trainer = exact.ready(tmp_path, build(lora=True, **WIDE), records(), model__precision="fp32")
    requests = [Request(prompt, 12 + index, 0.9, (index,)) for index, prompt in enumerate(prompts(20))]
    together = [answer.tokens.tolist() for answer in trainer.sampler(requests)]
    assert together == [trainer.sampler([request])[0].tokens.tolist() for request in requests]


def test_offloading(tmp_path):
    model = build(lora=True, **WIDE)
    trainer = exact.ready(tmp_path, model, records())
    trainer.engine.follow(Plan(64, 2, tiled=True, offloaded=True))
    assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(model, records()), BF16)


def test_fp8(tmp_path):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 units")
    assert verified(tmp_path, model=WIDE, model__precision="fp8", model__lora__rank=16)


def test_compiled_qlora_passes_verify(tmp_path, capsys):
    source = tiny.save(tmp_path / "model", **WIDE)
    settings = {"model__quantize": "4bit", "model__lora__rank": 16, "model__cuda_graphs": True}
    assert verify(exact.Trainer(exact.recipe(tmp_path, records(), model__name=source, **settings)))
    assert "goes on" not in capsys.readouterr().err


def sharded(folder):
    settings = {"parallel__sequence": 2, "model__cuda_graphs": True, "model__compile": False}
    return [verified(folder, model=WIDE | {"num_key_value_heads": heads}, **settings) for heads in (2, 1)]


def test_two_ranks_pass_verify_even_on_one_card(tmp_path):
    assert on_ranks(2, sharded, tmp_path) == [[True, True]] * 2


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-3), ("bf16", 0.15)])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "smolvlm"])
def test_pictures(tmp_path, name, precision, tolerance):
    """cuDNN runs a tower's convolution in TF32, even in fp32."""
    source = seeing.save(name, tmp_path / "model")
    data = seeing.records(tmp_path)
    settings = {"model__precision": precision, "model__train_towers": True, "model__cuda_graphs": True}
    trainer = seeing.ready(tmp_path, source, data, **settings)
    actual = trainer.train_step(), exact.gradients(trainer.model)
    assert trainer.engine.graphs
    assert_matches(actual, seeing.reference(source, tmp_path, data, towers=True), tolerance)
