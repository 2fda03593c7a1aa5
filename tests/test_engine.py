"""Work that the engine saves or overlaps, without changing the gradient."""

import copy

import exact
import pytest
import tiny
import torch
import torch.distributed as dist
from exact import assert_matches, build, records, reference
from ranks import on_ranks
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from trainer import UserError
from trainer.engine.annotator import StartingModel
from trainer.parallel import gradients


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operator, types, inputs=(), keywords=None):
        if operator is torch.ops.aten.mm.default:
            self.shapes.append((*inputs[0].shape, inputs[1].shape[1]))
        return operator(*inputs, **keywords or {})


def products(trainer):
    """[rows, inner, columns] of each product in a forward pass over the first step."""
    with Products() as seen:
        trainer.engine.score(trainer.steps.draw(1).samples)
    return seen.shapes


def test_projections_of_one_input_share_their_first_low_rank_product(tmp_path):
    model, data = build(lora=True), [record | {"labels": record["input_ids"]} for record in records([90])]
    trainer = exact.ready(tmp_path, model, data)
    ranks = [columns for _, _, columns in products(trainer) if columns in (4, 8, 12)]
    assert ranks == [12, 4, 8, 4] * 2  # queries, keys and values; the output; gate and up; down
    assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(model, data))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt"])
def test_only_targets_go_on_after_the_last_attention(tmp_path, kind):
    model = build(kind)
    data = [{"input_ids": list(range(50)), "labels": [-100] * 43 + list(range(43, 50))}]
    trainer = exact.ready(tmp_path, model, data)
    last = {"llama": "layers.1.mlp.down_proj", "gpt2": "h.1.mlp.act", "opt": "decoder.layers.1.activation_fn"}[kind]
    rows = []
    trainer.model.base_model.get_submodule(last).register_forward_pre_hook(lambda _, x: rows.append(x[0].shape[-2]))
    assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(model, data))
    assert trainer.engine.layout.trimmed
    assert rows == [50 if kind == "opt" else 7 + 2]  # OPT has no module around its MLP, so each product skips alone


def overlapped(folder):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(gradients, "BUCKET_BYTES", 4096)
        model, events, all_reduce = build(tie_word_embeddings=True), [], dist.all_reduce
        trainer = exact.ready(folder, model, records(), batch__tokens_per_device=41)
        monkeypatch.setattr(dist, "all_reduce", lambda *a, **k: events.append("sent") or all_reduce(*a, **k))
        first = trainer.model.model.layers[0].input_layernorm.weight
        first.register_post_accumulate_grad_hook(lambda _: events.append("finished"))
        assert_matches((trainer.train_step(), exact.gradients(trainer.model)), reference(model, records()))
    assert events[0] == "finished"  # the first micro-batch sends nothing
    return events[1:].index("finished")


def test_gradients_are_sent_while_the_last_backward_pass_runs(tmp_path):
    assert min(on_ranks(2, overlapped, tmp_path)) >= 5


def test_the_optimizer_is_queued_before_the_host_reads_the_step(tmp_path, monkeypatch):
    trainer, events = exact.ready(tmp_path, build(), records()), []
    trainer.optimizer.register_step_post_hook(lambda *_: events.append("optimizer"))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: events.append("read") or tensor)
    trainer.train_step()
    assert events == ["optimizer", "read"]


def test_a_change_of_mode_swaps_no_code(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "model"))
    trainer = exact.ready(tmp_path, model, records(), model__activation_checkpointing=True)
    before = [vars(module).get("forward") for module in trainer.model.modules()]
    trainer.model.eval()
    assert [vars(module).get("forward") for module in trainer.model.modules()] == before
    assert not trainer.model.use_kernels


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("qwen2", {}),
        ("llama", {"model__quantize": "4bit"}),
        ("llama", {"model__quantize": "8bit"}),
        ("llama", {"model__precision": "fp8"}),
    ],
    ids=str,
)
def test_a_young_adapter_does_not_round_away_in_bf16(tmp_path, kind, settings):
    source = tiny.save(tmp_path / "model", kind, hidden_size=256)
    settings = {"model__name": source, "model__precision": "bf16", "model__lora__rank": 8} | settings
    trainer = exact.Trainer(exact.recipe(tmp_path, records(), **settings))
    trainer.set_up()
    layer, states = trainer.model.base_model.model.model.layers[0].self_attn.q_proj, torch.randn(1000, 256).bfloat16()
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    with torch.no_grad(), trainer.engine.network.autocast():
        before = layer(states).float()
        up.normal_(std=1e-4)
        found = layer(states).float() - before
    expected = (2 * states.float() @ down.T @ up.T).detach()
    assert (found * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", ["bert", "megatron-bert"], ids=["packed", "unpacked"])
def test_a_bidirectional_model_is_refused_under_a_next_token_loss(tmp_path, kind):
    with pytest.raises(UserError, match="is bidirectional"):
        exact.ready(tmp_path, build(kind), records())


def test_a_failed_swap_of_the_reference_weights_restores_the_trained_ones(tmp_path):
    trainer = exact.ready(tmp_path, build(), records())
    reference_model = StartingModel(trainer.engine.network, temperature=1.0)
    for parameter in trainer.model.parameters():
        parameter.data += 1
    expected = copy.deepcopy(trainer.model.state_dict())
    reference_model._other[3] = torch.zeros(1, 2, 3)
    with pytest.raises(RuntimeError):
        reference_model.alone(trainer.draw(1).samples[0])
    torch.testing.assert_close(trainer.model.state_dict(), expected, atol=0, rtol=0)
