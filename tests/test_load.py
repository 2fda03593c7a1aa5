"""Loading: damaged files, and weights that are quantised."""

from pathlib import Path

import exact
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from trainer import Trainer
from trainer.errors import UserError

FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
WIDE = {"hidden_size": 64, "intermediate_size": 128}  # whole blocks, which bitsandbytes can repack


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("kept", [0.0, 0.001, 0.5])
def test_a_weight_file_that_is_cut_short_gives_one_line(tmp_path, file, kept):
    folder = Path(tiny.save(tmp_path / "model"))
    if file == "pytorch_model.bin":
        (folder / "model.safetensors").unlink()
        torch.save(tiny.model().state_dict(), folder / file)
    whole = (folder / file).read_bytes()
    (folder / file).write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(UserError, match=f"^model.name {folder} [^\n]+$"):
        Trainer(exact.recipe(tmp_path, exact.records(), model__name=str(folder))).train()


def in_four_bits(folder):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=BitsAndBytesConfig(**FOUR_BITS))


@pytest.mark.parametrize("source", ["recipe", "stored", "ready"])
def test_qlora_has_the_gradient_of_the_dequantised_model_even_after_generating(tmp_path, source):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    import peft

    folder = tiny.save(tmp_path / "model", **WIDE)
    settings = {"model__name": folder, "model__lora__rank": 4}
    ready = None
    if source == "recipe":
        settings["model__quantize"] = "4bit"
    elif source == "stored":
        in_four_bits(folder).save_pretrained(folder := str(tmp_path / "stored"))
        tiny.tokenizer().save_pretrained(folder)
        settings["model__name"] = folder
    else:
        ready = in_four_bits(folder)
        ready.generate(torch.tensor([[5, 6]]), max_new_tokens=1)
    run = Trainer(exact.recipe(tmp_path, exact.records(), **settings), ready)
    run.set_up()

    reference = tiny.model(**WIDE)
    for layer in reference.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = bitsandbytes.functional.quantize_4bit(layer.weight.data, blocksize=64, quant_type="nf4")
            layer.weight.data = bitsandbytes.functional.dequantize_4bit(*packed)
    reference = peft.get_peft_model(reference, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    trained = {name: parameter for name, parameter in run.model.named_parameters() if parameter.requires_grad}
    for name, parameter in trained.items():
        torch.nn.init.normal_(parameter, std=0.05)
        reference.get_parameter(name).data.copy_(parameter.data)

    step = run.steps.draw(1)
    with run.engine.network.as_stock():
        run.model.eval().generate(input_ids=torch.tensor([[5, 6]]), max_new_tokens=2)
    run.model.train()
    run.engine.forward_backward(step, 1.0)
    targets = sum(int((sample.labels[1:] != -100).sum()) for sample in step.samples)
    for sample in step.samples:
        ids = torch.tensor(sample.input_ids)[None].long()
        reference(
            input_ids=ids, labels=torch.tensor(sample.labels)[None].long(), num_items_in_batch=targets
        ).loss.backward()
    found = torch.cat([parameter.grad.flatten() for parameter in trained.values()])
    expected = torch.cat([reference.get_parameter(name).grad.flatten() for name in trained])
    # A repacked weight's scales were rounded to bf16 for good.
    assert (found - expected).norm() < (2e-2 if source == "ready" else 1e-4) * expected.norm()


def test_quantised_weights_without_adapters_are_refused(tmp_path):
    pytest.importorskip("bitsandbytes")
    in_four_bits(tiny.save(tmp_path / "model", **WIDE)).save_pretrained(tmp_path / "stored")
    tiny.tokenizer().save_pretrained(tmp_path / "stored")
    with pytest.raises(UserError, match=r"quantised, so they cannot train\. Add --model"):
        Trainer(exact.recipe(tmp_path, exact.records(), model__name=str(tmp_path / "stored"))).train()
    assert not (tmp_path / "run" / "checkpoints").exists()
