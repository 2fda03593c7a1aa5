"""LoRA on routed experts, against PEFT's own forward pass."""

import copy

import exact
import families
import numpy as np
import peft
import pytest
import tiny
import torch
from ranks import on_ranks
from torch.utils._python_dispatch import TorchDispatchMode

from trainer import LoraConfig, Trainer
from trainer.errors import UserError
from trainer.model.experts import grouped, layer
from trainer.model.heads import Head
from trainer.model.lora import add_adapters

# Gated; transposed with biases; not gated, beside Mamba; beside shared experts.
KINDS = ["qwen3_moe", "gpt_oss_bf16", "nemotron3", "glm4_7_flash"]


def base(name, **changes):
    family = families.FAMILIES[name]
    if not family.installed:
        pytest.skip(f"this transformers has no {family.architecture}")
    config = families.config_of(family)
    config.update({"initializer_range": 0.1, **changes})
    torch.manual_seed(0)
    model = family.model_class(config)
    for path, parameter in model.named_parameters():
        if path.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def awake(model):
    """With both halves of each adapter non-zero, so that both have gradients."""
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


def with_adapters(name, **lora):
    return awake(add_adapters(base(name), LoraConfig(**{"rank": 4, "alpha": 6} | lora), Head(), [], []))


def adapted_names(model):
    """Of layers and stacks, from after the decoder layer's number."""
    tuner = model.base_model
    names = (*tuner.targeted_module_names, *tuner.targeted_parameter_names)
    return {name.partition("layers.")[2].partition(".")[2] or name for name in names}


@pytest.mark.parametrize("seed", range(12))
def test_grouped_products_equal_a_product_for_each_row(seed):
    random = np.random.default_rng(seed)
    inputs, outputs = [(8, 16), (5, 7), (256, 256)][seed % 3]  # torch's product, the loop, and oneDNN
    counts = torch.tensor(random.integers(0, 20, 5) * (random.random(5) < 0.7)) + torch.tensor([0, 1, 0, 0, 0])
    torch.manual_seed(seed)
    rows = torch.randn(int(counts.sum()), inputs, requires_grad=True)
    stored = torch.randn((5, inputs, outputs) if seed % 2 else (5, outputs, inputs), requires_grad=True)
    weights = stored.mT if seed % 2 else stored
    found = grouped.grouped_linear(rows, weights, counts.cumsum(0).int())
    expected = torch.einsum("ri,roi->ro", rows, weights.repeat_interleave(counts, 0))
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, (rows, stored), grad)],
        [expected, *torch.autograd.grad(expected, (rows, stored), grad)],
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("name", KINDS)
def test_adapters_on_experts_have_pefts_gradient(tmp_path, name):
    model = with_adapters(name)
    assert any("experts.down_proj" in target for target in adapted_names(model))
    run = exact.ready(tmp_path, model, exact.records(), model__activation_checkpointing=name == "qwen3_moe")
    assert all(experts.forward.__func__ is layer.forward for experts in layer.expert_layers(run.model))
    exact.assert_matches((run.train_step(), exact.gradients(run.model)), exact.reference(model, exact.records()))


def sharded_step(folder):
    settings = {"parallel__sequence": 2, "parallel__sharding": "fsdp", "model__activation_checkpointing": True}
    return exact.step(folder, with_adapters("qwen3_moe"), exact.records(), **settings)


def test_under_fsdp_recomputation_and_sequence_parallelism(tmp_path):
    expected = exact.reference(with_adapters("qwen3_moe"), exact.records())
    for found in on_ranks(2, sharded_step, tmp_path):
        exact.assert_matches(found, expected)


class StackCopies(TorchDispatchMode):
    """Records the operators that make a new tensor in the shape of a stack."""

    def __init__(self, shape):
        super().__init__()
        self.shape = sorted(shape)
        self.operators = []

    def __torch_dispatch__(self, operator, types, inputs=(), keywords=None):
        result = operator(*inputs, **keywords or {})
        if isinstance(result, torch.Tensor) and sorted(result.shape) == self.shape and not operator.is_view:
            self.operators.append(operator)
        return result


def test_no_pass_copies_a_stack(tmp_path):
    model = with_adapters("gpt_oss_bf16")
    shape = next(layer.expert_layers(model)).get_base_layer().gate_up_proj.shape
    prompt = torch.tensor([[5, 6, 7]])
    with StackCopies(shape) as pefts:
        expected = model.generate(input_ids=prompt, max_new_tokens=3)
    assert pefts.operators

    run = Trainer(exact.recipe(tmp_path, exact.records()), model, tiny.tokenizer())
    with StackCopies(shape) as ours:
        run.set_up()
        run.train_step()
        with run.engine.network.as_stock():
            found = run.model.generate(input_ids=prompt, max_new_tokens=3)
    assert not ours.operators
    assert found.tolist() == expected.tolist()


def test_layers_compile_once_and_whole(tmp_path):
    run = exact.ready(tmp_path, with_adapters("qwen3_moe"), exact.records())
    torch._dynamo.reset()
    for tokens in (9, 14, 21):
        for block in run.engine.network.stock.model.layers:
            states = torch.randn(1, tokens, families.WIDTH, requires_grad=True)
            inputs = [states, *(parameter for parameter in block.mlp.parameters() if parameter.requires_grad)]
            compiled = torch.compile(block.mlp.forward, backend="aot_eager", dynamic=True, fullgraph=True)
            with torch._dynamo.config.patch(error_on_recompile=True):
                found = torch.autograd.grad(compiled(states).square().sum(), inputs)
            torch.testing.assert_close(found, torch.autograd.grad(block.mlp(states).square().sum(), inputs))


def test_experts_that_the_grouped_pass_gets_wrong_keep_their_own(tmp_path, monkeypatch, capsys):
    model = with_adapters("qwen3_moe")
    kind = type(next(layer.expert_layers(model)).get_base_layer())
    own = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *inputs: 2 * own(*inputs))
    exact.assert_matches(exact.step(tmp_path, model, exact.records()), exact.reference(model, exact.records()))
    assert "The experts run by their own code" in capsys.readouterr().err


ATTENTION = {f"self_attn.{name}_proj" for name in "qkvo"}
STACKS = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}


@pytest.mark.parametrize(
    ("name", "targets", "expected"),
    [
        ("qwen3_moe", "all-linear", ATTENTION | STACKS),
        ("qwen3_moe", "q_proj, gate_proj,up_proj,down_proj", {"self_attn.q_proj"} | STACKS),
        ("gpt_oss_bf16", ("experts",), STACKS),
        ("glm4_7_flash", "shared_experts.up_proj", {"mlp.shared_experts.up_proj"}),
        ("gemma4_e", "q_proj", {"self_attn.q_proj"}),  # not the towers' wrapped layers of that name
    ],
)
def test_targets(name, targets, expected):
    assert adapted_names(with_adapters(name, targets=targets)) == expected


def test_the_default_leaves_out_routers_and_what_mamba_reads_directly():
    assert not any("router" in name for name in adapted_names(with_adapters("gemma4_moe")))
    names = adapted_names(with_adapters("nemotron3"))
    assert "mixer.in_proj" in names
    assert "mixer.out_proj" not in names


def test_experts_outside_the_interface_are_left_out_with_a_word(capsys):
    model = tiny.model("llama4_text", head_dim=8, num_local_experts=4, intermediate_size_mlp=32)
    model = add_adapters(model, LoraConfig(rank=2), Head(), [], [])
    assert model(input_ids=torch.tensor([[5, 6]])).logits.isfinite().all()  # its router is a linear layer
    assert "The routed experts get no adapters" in capsys.readouterr().err


@pytest.mark.parametrize("targets", ["q_proj,v_porj", "q_proj,qkv", "q_proj,"])  # `qkv` is only in the tower
def test_a_target_that_matches_nothing_is_an_error(targets):
    with pytest.raises(UserError, match=r"which matches no layer.*Choose from down_proj, gate_proj, k_proj"):
        with_adapters("qwen3_vl", targets=targets)


def test_plain_peft_loads_the_adapter_of_a_deep_model(tmp_path):
    """With many targets PEFT shortens their names, and on loading takes some short names for the experts."""
    changes = {"num_hidden_layers": 4, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
    model = awake(add_adapters(base("glm4_7_flash", **changes), LoraConfig(rank=4, dropout=0.1), Head(), [], []))
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base("glm4_7_flash", **changes), tmp_path)
    ids = torch.tensor([[5, 6, 7, 8]])
    torch.testing.assert_close(loaded(input_ids=ids).logits, model.eval()(input_ids=ids).logits)


def test_dropout_reaches_the_experts(tmp_path):
    run = exact.ready(
        tmp_path, base("qwen3_moe"), exact.records(), model__lora__targets="experts", model__lora__dropout=0.5
    )
    ids = torch.tensor([[5, 6, 7, 8]])
    with run.engine.network.as_stock():
        awake(run.model).train()
        assert not torch.equal(run.model(input_ids=ids).logits, run.model(input_ids=ids).logits)
        run.model.eval()
        assert torch.equal(run.model(input_ids=ids).logits, run.model(input_ids=ids).logits)


def rounded(stack, bits):
    """[experts, outputs, inputs] through blocks of 64, each with its own scale."""
    from bitsandbytes.functional import get_4bit_type

    levels = get_4bit_type("nf4", "cpu") if bits == "4bit" else torch.arange(-127, 128) / 127
    blocks = stack.reshape(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True)
    return (levels[((blocks / scales)[..., None] - levels).abs().argmin(-1)] * scales).view(stack.shape)


@pytest.mark.parametrize(("name", "bits"), [("qwen3_moe", "4bit"), ("gpt_oss_bf16", "4bit"), ("qwen3_moe", "8bit")])
def test_quantised_experts_have_the_gradient_of_the_rounded_model(tmp_path, monkeypatch, name, bits):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("trainer.model.experts.quantized.PART", 64 * 100)
    model = with_adapters(name)
    reference = copy.deepcopy(model)
    for path, stack in reference.named_parameters():
        if path.endswith(("gate_up_proj", "down_proj")):
            stack = stack.data.mT if name == "gpt_oss_bf16" else stack.data
            stack.copy_(rounded(stack, bits))
    found = exact.step(tmp_path, model, exact.records(), model__quantize=bits, model__lora__rank=4)
    exact.assert_matches(found, exact.reference(reference, exact.records()), 1e-3)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss"])
def test_quantize_covers_the_experts_or_says_what_it_left_out(tmp_path, capsys, name):
    pytest.importorskip("bitsandbytes")
    base(name)
    folder = families.save(name, tmp_path / "model")
    run = Trainer(
        exact.recipe(tmp_path, exact.records(), model__name=folder, model__quantize="4bit", model__lora__rank=4)
    )
    run.set_up()
    assert np.isfinite(run.train_step()["grad_norm"])
    dtypes = {path: parameter.dtype for path, parameter in run.model.named_parameters()}
    assert {dtype for path, dtype in dtypes.items() if path.endswith("gate_up_proj")} == {torch.uint8}
    assert all(dtype.is_floating_point for path, dtype in dtypes.items() if ".visual." in path)
    # Transformers loads a checkpoint with one kind of quantisation, so MXFP4's attention layers stay as stored.
    assert ("model.quantize leaves out" in capsys.readouterr().err) == (name == "gpt_oss")


@pytest.mark.parametrize("stack", ["gate_up_proj", "down_proj"])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss_bf16"])
def test_a_young_expert_adapter_does_not_round_away_in_bf16(name, stack):
    model = with_adapters(name).bfloat16()
    experts_layer = next(layer.expert_layers(model))
    experts, wrappers = layer.unwrap(experts_layer)
    states = torch.randn(8000, model.config.hidden_size).bfloat16()
    routing = torch.rand(8000, len(experts.down_proj)).topk(2)

    def compute_output(dtype, scale, forward):
        for wrapper in wrappers:
            wrapper.scaling["default"] = scale if wrapper.parameter_name == stack else 0.0
        return forward(experts_layer.to(dtype), states.to(dtype), routing.indices, routing.values.to(dtype)).float()

    with torch.no_grad():
        actual = compute_output(torch.bfloat16, 0.005, layer.forward) - compute_output(torch.bfloat16, 0, layer.forward)
        peft_forward = type(experts_layer).forward
        expected = compute_output(torch.float32, 0.005, peft_forward) - compute_output(torch.float32, 0, peft_forward)
    assert (actual * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.1)
