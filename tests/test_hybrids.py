"""Convolutions and scans pack, share prefixes and shard as exactly as attention does."""

import sys
from dataclasses import replace

import exact
import families
import kernel_packages
import numpy as np
import peft
import pretend
import pytest
import tiny
import torch
from exact import assert_matches, records, reference, step
from ranks import on_ranks
from transformers import CONFIG_MAPPING

from trainer import Collator, SequenceParallel, Trainer
from trainer.engine.memory import Plan
from trainer.generate.decoder import Decoder
from trainer.generate.sampler import Request
from trainer.model.network import layers
from trainer.model.recurrent import interface
from trainer.model.recurrent.row import Row
from trainer.parallel.mesh import Mesh

LAST_RECURRENT = {"layer_types": ["full_attention", "linear_attention"]}
DELTA_NET = {
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 6, "mamba_n_groups": 1, "mamba_chunk_size": 16}
INDEXED = DELTA_NET | {
    "full_attention_interval": 2,
    "hc_lowrank": 8,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "indexer_n_heads": 2,
    "indexer_head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
HYBRIDS = {
    "qwen3_5_text": DELTA_NET | LAST_RECURRENT,
    "olmo_hybrid": DELTA_NET | {"layer_types": ["linear_attention", "full_attention"]},
    "kimi_linear": {
        **LAST_RECURRENT,
        "mlp_layer_types": ["dense", "dense"],
        "num_key_value_heads": 4,
        "linear_num_heads": 2,
        "linear_head_dim": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
    "bamba": MAMBA | {"attn_layer_indices": [0]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "mamba_n_groups": 2, "head_dim": 8},
    "mamba2": {"num_heads": 8, "head_dim": 8, "state_size": 6, "n_groups": 2, "chunk_size": 16},
    "lfm2": {"layer_types": ["full_attention", "conv"], "conv_bias": True, "block_auto_adjust_ff_dim": False},
}
MECHANISMS = ["qwen3_5_text", "kimi_linear", "bamba", "lfm2"]


def build(kind, lora=False, **changes):
    """With slow decay. As initialised, a state fades within a few tokens, and losing it would hardly show."""
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    model = tiny.model(kind, **HYBRIDS.get(kind, {}) | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.uniform_(parameter, -4.0, -1.0)
        elif name.endswith(("dt_bias", "conv1d.bias", "conv.bias")):
            torch.nn.init.normal_(parameter, std=0.5)
    if lora:
        targets = r".*\.(in_proj\w*|[qkv]_proj|up_proj|w1)"
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    return model


def mixed(seed=1):
    """A prefix tree, a sample of several chunks, and one shorter than a convolution."""
    return exact.tree(seed, 7) + records([75, 2])


def stepped(trainer):
    return trainer.train_step(), exact.gradients(trainer.model)


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(HYBRIDS)))
def test_a_packed_row_with_shared_prefixes(tmp_path, seed, kind):
    model = build(kind)
    found = step(tmp_path, model, mixed(seed))
    assert_matches(found, reference(model, mixed(seed)))
    assert found[0]["computed_tokens"] < 0.8 * found[0]["tokens"]


@pytest.mark.parametrize("kind", MECHANISMS)
def test_padded_rows_recomputed_under_lora(tmp_path, kind):
    model = build(kind, lora=True)
    trainer = exact.ready(tmp_path, model, records(), batch__mode="pad_to_longest")
    trainer.engine.follow(Plan(100, recomputed=2, tiled=True))
    assert_matches(stepped(trainer), reference(model, records()))


@pytest.mark.parametrize("kind", MECHANISMS)
def test_a_recurrent_last_layer_is_trimmed(tmp_path, kind):
    model = build(kind)
    data = [record | {"labels": [-100] * (len(record["input_ids"]) - 1) + [5]} for record in mixed()]
    trainer = exact.ready(tmp_path, model, data)
    assert trainer.engine.layout.trimmed
    assert_matches(stepped(trainer), reference(model, data))


def test_compiled_layers_are_traced_once(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.private.compile_with_inductor", lambda graph, _: graph.forward)
    torch.compiler.reset()
    model = build("qwen3_5_text", layer_types=["linear_attention"] * 2)
    data = [record | {"labels": record["input_ids"]} for seed in range(4) for record in exact.tree(seed, 4)]
    settings = {"model__compile": True, "model__activation_checkpointing": True, "batch__samples_per_step": 6}
    trainer = exact.ready(tmp_path, model, data, **settings)
    trainer.train_step()
    compilations = trainer.engine.compiler.compilations
    assert_matches(stepped(trainer), reference(model, [data[index] for index in trainer.order.indices(2)]))
    assert trainer.engine.compiler.compilations == compilations > 0


@pytest.mark.parametrize("seed", range(20))
def test_levels_and_seams_of_random_trees(seed):
    """Each token is scanned once, after exactly the tokens of its sample; a window holds the same."""
    data = exact.tree(seed, 12)
    batch = Collator(share_prefixes=True)(data)
    ids = batch.input_ids[0]
    row = Row(batch.segments, ids.device)
    pending = (ids if row.tree.order is None else ids[row.tree.order]).tolist()
    scanned = []
    above = []
    for level in row.tree.levels:
        starts = [()] * len(level.lengths) if level.parents is None else [above[run] for run in level.parents]
        above = []
        for text, length in zip(starts, level.lengths, strict=True):
            for _ in range(length):
                text = (*text, pending.pop(0))
                scanned.append(text)
            above.append(text)
    beginnings = {tuple(record["input_ids"][:end]) for record in data for end in range(1, len(record["input_ids"]) + 1)}
    assert set(scanned) == beginnings
    assert len(scanned) == len(ids)

    seams = row.seams(width=3, dilation=2)
    table = torch.full((seams.table_size,), -1).index_copy(0, seams.slots, ids[seams.held])
    windows = torch.cat([torch.full((4,), -1), ids]).unfold(0, 5, 1)[:, ::2]
    windows = windows.index_copy(0, seams.positions, table[seams.windows])
    texts = scanned if row.tree.inverse is None else [scanned[index] for index in row.tree.inverse]
    assert windows.tolist() == [[*(-1,) * 4, *text][-5::2] for text in texts]


def sharded(folder, kinds, settings):
    for kind in kinds:
        model = build(kind)
        assert_matches(step(folder, model, mixed(), **settings), reference(model, mixed()))
    model = build("bamba", lora=True)
    assert_matches(step(folder, model, records([2]), **settings), reference(model, records([2])))
    model = build(kinds[0])
    parallel = SequenceParallel(model, settings["parallel__sequence"])
    loss = parallel.backward(Collator(share_prefixes=True)(mixed()))
    parallel.reduce_gradients()
    assert_matches(({"loss": loss.item()}, exact.gradients(model)), reference(build(kinds[0]), mixed()))
    return True


@pytest.mark.parametrize(
    ("ranks", "settings"), [(2, {"parallel__sharding": "fsdp", "model__activation_checkpointing": True}), (3, {})]
)
def test_sequence_ranks(tmp_path, ranks, settings):
    """Three ranks divide none of the heads."""
    assert all(on_ranks(ranks, sharded, tmp_path, MECHANISMS, settings | {"parallel__sequence": ranks}))


def test_the_model_is_stock_outside_our_passes(tmp_path):
    model = build("qwen3_5_text")
    ids = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long(), "max_new_tokens": 4, "pad_token_id": 0}
    expected = model.generate(**inputs)
    generated = []

    class Consulting(Trainer):
        def token_loss(self, logits, targets):
            generated.append(model.generate(**inputs))  # another model from the same file
            return super().token_loss(logits, targets)

    trainer = exact.ready(tmp_path, model, records(), Consulting)
    trainer.train_step()
    assert generated
    assert all(torch.equal(ids, expected) for ids in (*generated, trainer.model.generate(**inputs)))


def test_mambas_fused_path_never_runs(tmp_path, monkeypatch):
    model = build("bamba")
    expected = reference(model, records())
    monkeypatch.setattr(sys.modules[type(model).__module__], interface.FUSED_MAMBA, lambda *_, **__: pytest.fail())
    assert_matches(step(tmp_path, model, records()), expected)


def test_a_leak_that_only_training_has(tmp_path, capsys):
    def leak(module, _, states):
        return states + 1e-9 * states.cumsum(1) if module.training else states

    model = build("lfm2")
    model.model.layers[1].conv.register_forward_hook(leak)
    assert not exact.ready(tmp_path, model, records()).engine.network.packed
    assert "carry information from one sample" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "obstacle"),
    [
        ({"indexer_budget": 76}, None),
        ({"indexer_budget": 32}, "an indexer picks the keys of samples longer than 32 tokens"),
        (
            {"indexer_budget": 76, "ple_layer_ids": [1], "ple_embed_dim": 16, "ngram_vocab_size_base": 50},
            "its layers carry information from one sample in a row to the next",
        ),
    ],
)
def test_indexed_attention_packs_within_its_budget(tmp_path, changes, obstacle):
    model = build("qwen4_moe_text", **INDEXED | changes)
    data = exact.tree(1, 4) + records([76, 60, 2])
    trainer = exact.ready(tmp_path, model, data)
    assert trainer.engine.passes.findings.obstacle == obstacle
    assert_matches(stepped(trainer), reference(model, data))


def test_layers_are_the_text_models_beside_a_larger_tower():
    family = families.FAMILIES["qwen3_5"]
    tower = families.QWEN_TOWER | {"depth": 40}
    model = family.model_class(families.config_of(replace(family, multimodal={"vision_config": tower})))
    assert layers(model) == list(model.model.language_model.layers)


@pytest.mark.parametrize(
    ("kind", "packages", "used"),
    [
        ("qwen3_5_text", ["fla"], {"causal_conv1d": 1, "chunk_gated_delta_rule": 2}),
        ("kimi_linear", ["fla", "causal_conv1d"], {"causal_conv1d_fn": 1, "chunk_kda": 2}),
        ("bamba", ["fla", "mamba_ssm"], {"causal_conv1d": 1, "chunk_simple_gla": 2}),
        ("bamba", ["mamba_ssm"], {"mamba_chunk_scan_combined": 5}),
    ],
)
def test_a_package_gets_one_call_for_each_depth(tmp_path, monkeypatch, capsys, kind, packages, used):
    model = build(kind)
    start = records([20])[0]["input_ids"]
    tails = [record["input_ids"] for record in records([5, 9, 2], seed=1)]
    data = [{"input_ids": start + tail, "labels": start + tail} for tail in tails] + records([7], seed=2)
    calls = kernel_packages.install(monkeypatch, packages)
    trainer = exact.ready(tmp_path, model, data)
    calls.clear()
    assert_matches(stepped(trainer), reference(model, data))
    assert calls == used
    assert "plain torch" not in capsys.readouterr().err


def forgets_its_first_state(kernel, **options):
    return kernel(**options | {"initial_state": None})


def gives_states_no_gradient(kernel, **options):
    out, states = kernel(**options)
    return out, None if states is None else states.detach()


def ignores_bounds(kernel, *inputs, seq_idx=None, **options):
    return kernel(*inputs, **options)


def does_not_compile(*_, **__):
    raise ValueError("no such instruction")


@pytest.mark.parametrize(
    ("kind", "package", "name", "fault", "message"),
    [
        ("qwen3_5_text", "fla", "chunk_gated_delta_rule", forgets_its_first_state, "is off by"),
        ("kimi_linear", "fla", "chunk_kda", gives_states_no_gradient, "is off by"),
        ("bamba", "mamba_ssm", "mamba_chunk_scan_combined", ignores_bounds, "is off by"),
        ("lfm2", "fla", "causal_conv1d", does_not_compile, "failed (no such instruction)"),
    ],
)
def test_a_faulty_kernel_is_left_out(tmp_path, monkeypatch, capsys, kind, package, name, fault, message):
    model = build(kind)
    kernel_packages.install(monkeypatch, [package], {name: fault})
    assert_matches(step(tmp_path, model, mixed()), reference(model, mixed()))
    said = capsys.readouterr().err
    assert f"{name} of {package} {message}" in said
    assert ("plain torch" in said) == (kind in ("kimi_linear", "bamba"))  # Qwen3.5 has a second kernel


def test_a_gpu_without_packages_is_told_once(tmp_path, monkeypatch, capsys):
    model = build("falcon_h1")
    kernel_packages.install(monkeypatch, [])
    exact.ready(tmp_path, model, records())
    assert capsys.readouterr().err.count("slow on a GPU. Install packtune with its [kernels] extra.") == 1


def test_all_ranks_step_back_together(monkeypatch):
    model = build("qwen3_5_text")
    kernel_packages.install(monkeypatch, ["fla"])
    assert len(SequenceParallel(model).passes.network.recurrence.kernels) == 2
    monkeypatch.setattr(Mesh, "all_gather", lambda _, own: [own, "is off by 1" if own is None else own])
    assert not SequenceParallel(model).passes.network.recurrence.kernels


@pytest.mark.parametrize("packages", [[], ["fla"]])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "bamba"])
def test_half_precision(tmp_path, monkeypatch, capsys, kind, packages):
    model = build(kind)
    kernel_packages.install(monkeypatch, packages)
    assert_matches(step(tmp_path, model, mixed(), model__precision="bf16"), reference(model, mixed()), 0.1)
    assert "goes on without" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", MECHANISMS)
def test_graphs_replay_around_convolutions_and_scans(tmp_path, monkeypatch, kind):
    pretend.use_graphs(monkeypatch)
    model = build(kind)
    trainer = exact.ready(tmp_path, model, exact.tree(0), model__cuda_graphs=True, batch__tokens_per_device=64)
    assert_matches(stepped(trainer), reference(model, exact.tree(0)))
    assert trainer.engine.graphs


@pytest.mark.parametrize("kind", MECHANISMS)
def test_cached_states_continue_each_prompt(tmp_path, kind):
    model = build(kind)
    trainer = exact.ready(tmp_path, model, records())
    texts = list({tuple(record["input_ids"]): np.array(record["input_ids"]) for record in exact.tree(3)}.values())
    expected = torch.stack(
        [exact.stock(model)(torch.tensor(text)[None], use_cache=False).logits[0, -1] for text in texts]
    )
    decoder = Decoder(trainer.engine.layout, len(texts), 128, lambda: None)
    with torch.no_grad():
        decoder.prefill([Request(text[:-2], 2) for text in texts], range(len(texts)), max_tokens=100)
        for offset in (2, 1):
            inputs = [[text[-offset], len(text) - offset, len(text) - offset] for text in texts]
            actual = decoder.compute_logits(np.array(inputs).T)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)
