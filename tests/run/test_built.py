"""A run goes on with the model that it began with, though a new run would build another."""

import families
import pytest
import runs

from trainer import LoraConfig, main
from trainer.model.lora_targets import Targets

# Format 1 took the causal class, froze no tower, and left the experts without adapters.
AS_FORMAT_1 = {
    "trainer.model.load.is_multimodal": lambda config: False,
    "trainer.model.freeze.towers": lambda model: {},
    "trainer.model.freeze.vision_parameters": lambda model: {},
    "trainer.model.lora.find_targets": lambda *_: Targets(["q_proj", "v_proj"], [], None),
}


@pytest.mark.parametrize(("name", "lora"), [("qwen3_5_moe", LoraConfig(rank=2)), ("gemma3", None)])
def test_resumes_and_exports(tmp_path, monkeypatch, name, lora):
    recipe = runs.make_recipe(tmp_path, families.save(name, tmp_path / "model"), model__lora=lora, train__epochs=1)
    with monkeypatch.context() as earlier:
        for target, replacement in AS_FORMAT_1.items():
            earlier.setattr(target, replacement)
        runs.train(runs.elsewhere(recipe))
        runs.crash(recipe, 3)
    assert runs.steps_trained(recipe) == [3]
    runs.assert_same_run(recipe, runs.elsewhere(recipe))
    main(recipe, arguments=["export", "--merge"] if lora else ["export"])
    assert (tmp_path / "run" / "export" / "model.safetensors").is_file()
