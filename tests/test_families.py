"""Current models in their published form: each trains, passes `verify` and exports whole."""

import json
import re
import warnings
from pathlib import Path

import exact
import families
import peft
import pytest
import torch
from families import FAMILIES
from ranks import on_ranks
from safetensors.torch import load_file
from transformers import Mxfp4Config

from trainer import Trainer, main
from trainer.commands.verify import verify
from trainer.model.experts.layer import expert_layers

INSTALLED = [name for name, family in FAMILIES.items() if family.installed]
TOWER = re.compile(r"visual|vision|audio|multi_modal")
IDS = torch.tensor([[5, 60, 7, 180, 9, 10, 211, 12, 13, 14]])
LORA = {"model__lora__rank": 4}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return {name: families.save(name, folder / name) for name in INSTALLED}


@pytest.fixture(params=FAMILIES)
def name(request):
    if request.param not in INSTALLED:
        pytest.skip(f"this transformers has no {FAMILIES[request.param].architecture}")
    return request.param


def recipe(folder, source, **settings):
    records = exact.records((21, 3, 12, 9))
    return exact.recipe(folder, records, model__name=source, log__examples=0, **settings)


def trained(folder, source, **settings):
    run = Trainer(recipe(folder, source, optim__lr=1e-2, train__max_steps=2, **settings))
    run.train()
    return run


def loaded(name, folder):
    """By transformers alone, as the published class."""
    stored = json.loads(Path(folder, "config.json").read_text())
    options = {"quantization_config": Mxfp4Config(dequantize=True)} if "quantization_config" in stored else {}
    model, report = FAMILIES[name].model_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    return model.float()


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS, use_cache=False).logits


def on_disk(folder):
    return {key: weight for path in Path(folder).glob("model*.safetensors") for key, weight in load_file(path).items()}


def assert_whole(name, source, export, model):
    family = FAMILIES[name]
    before = on_disk(source)
    after = on_disk(export)
    assert json.loads(Path(export, "config.json").read_text())["architectures"] == [family.architecture]
    if family.mxfp4:  # trained experts no longer fit in four bits
        assert after.keys() == {re.sub(r"_(blocks|scales)$", "", key) for key in before}
    else:
        assert {key: weight.shape for key, weight in after.items()} == {key: w.shape for key, w in before.items()}
    for key in before.keys() & after.keys():
        assert after[key].dtype == before[key].dtype, key
        if TOWER.search(key) or (family.mtp and key.startswith(family.mtp[1])):
            assert torch.equal(after[key], before[key]), key
    for file in families.PROCESSOR_FILES if family.processor else ():
        assert Path(export, file).read_bytes() == Path(source, file).read_bytes()
    # What is left of the change that training made is the rounding to bf16.
    change = logits(model) - logits(loaded(name, source))
    assert (logits(loaded(name, export)) - logits(model)).norm() < 0.15 * change.norm()


def test_trains_in_full_and_exports_whole(tmp_path, sources, name):
    run = trained(tmp_path, sources[name])
    assert type(run.model) is FAMILIES[name].model_class
    assert run.engine.network.packed
    assert all(p.requires_grad != bool(TOWER.search(key)) for key, p in run.model.named_parameters())
    assert_whole(name, sources[name], tmp_path / "run" / "final", run.model)


def test_trains_a_plain_peft_adapter_and_merges_whole(tmp_path, sources, name):
    run = trained(tmp_path, sources[name], **LORA)
    assert run.engine.network.packed
    final = tmp_path / "run" / "final"
    saved = load_file(final / "adapter_model.safetensors")
    assert not any(TOWER.search(key) for key in saved)
    stacks = [weight for key, weight in saved.items() if re.search(r"\.experts\.(base_layer\.)?lora_B", key)]
    assert len(stacks) == 2 * len(list(expert_layers(run.model)))
    assert all(weight.any() for weight in stacks)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="peft")
        adapted = peft.PeftModel.from_pretrained(loaded(name, sources[name]), final)
    torch.testing.assert_close(peft.get_peft_model_state_dict(adapted), saved, rtol=0, atol=0)
    torch.testing.assert_close(logits(adapted), logits(run.model))

    main(run.recipe, arguments=["export", "--merge", "--to", str(tmp_path / "merged")])
    assert_whole(name, sources[name], tmp_path / "merged", run.model)


def verdicts(folder, sources):
    """In full with a copy on each rank, and with LoRA under FSDP."""
    found = {}
    for name, source in sources.items():
        found[name, "full"] = verify(Trainer(recipe(folder, source, parallel__sequence=2)))
        sharded = recipe(folder, source, parallel__sequence=2, parallel__sharding="fsdp", **LORA)
        found[name, "lora"] = verify(Trainer(sharded))
    return found


def test_all_pass_verify_on_two_ranks(tmp_path, sources):
    for found in on_ranks(2, verdicts, tmp_path, sources):
        assert found == {(name, mode): True for name in INSTALLED for mode in ("full", "lora")}


def test_the_manual_lists_these_families():
    def row(family):
        parts = {
            "towers": family.multimodal,
            "experts": any("experts" in key for key in family.text),
            "recurrent layers": any(word in str(family.text) for word in ("linear_", "conv")),
            "MTP weights": family.mtp,
        }
        has = ", ".join(part for part, present in parts.items() if present) or "dense"
        return f"| {family.title} | `{family.architecture}` | {has} |"

    manual = (Path(__file__).parents[1] / "docs" / "models.md").read_text("utf-8")
    listed = re.findall(r"^\| .+ \| `\w+For\w+` \|.*$", manual, re.MULTILINE)
    assert listed == [row(family) for family in FAMILIES.values()]
