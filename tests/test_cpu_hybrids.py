"""With flash-linear-attention installed, transformers 5.17 sends CPU tensors to its Triton kernels."""

from functools import wraps

import exact
import pytest
import tiny
import torch
from test_hybrids import HYBRIDS
from transformers.models.qwen3_5 import modeling_qwen3_5

from trainer import Trainer
from trainer.checkpoint.spot_check import SpotCheck
from trainer.model.heads import Head

INPUT_IDS = torch.arange(3, 9)[None]


@pytest.fixture
def model_and_logits(monkeypatch):
    """Returns a hybrid model whose delta rule raises as Triton does, and its logits from before that."""
    model = tiny.model("qwen3_5_text", **HYBRIDS["qwen3_5_text"]).eval()
    logits = model(INPUT_IDS).logits[0].detach()

    @wraps(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    def raise_without_driver(*_, **__):
        raise RuntimeError("0 active drivers")

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", raise_without_driver)
    with pytest.raises(RuntimeError, match="active drivers"):
        model(INPUT_IDS)
    return model, logits


def test_export_check_runs_without_triton(model_and_logits):
    model, logits = model_and_logits
    tokens = INPUT_IDS[0].tolist()
    spot_check = SpotCheck([{"input_ids": tokens, "labels": tokens}], starting=None)
    actual = spot_check.outputs_of(model, Head(), torch.float32, torch.device("cpu"))
    assert actual == pytest.approx(logits.log_softmax(-1)[range(5), tokens[1:]].tolist(), abs=1e-5)


def test_model_runs_without_triton_between_steps(model_and_logits, tmp_path):
    model, logits = model_and_logits
    trainer = Trainer(exact.recipe(tmp_path, [{"input_ids": INPUT_IDS[0].tolist()}]), model, tiny.tokenizer())
    with trainer.set_up().engine:
        torch.testing.assert_close(trainer.model(INPUT_IDS).logits[0], logits)
