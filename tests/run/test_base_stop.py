"""An adapter whose turns end on a token that its base model does not stop on."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny
from prepared import END, EOS, assistant, jsonl, shown, user
from runs import LORA, changed, make_recipe, train
from transformers import AutoTokenizer, GenerationConfig

from trainer import LoraConfig, Trainer

pytestmark = pytest.mark.usefixtures("without_plots")

MESSAGES = [user("one"), assistant("two"), user("three"), assistant("four")]
ORIGINAL_TARGETS = [f"two{END}", f"four{END}"]


@pytest.fixture
def recipe(tmp_path):
    path = jsonl(tmp_path / "chat.jsonl", [{"messages": MESSAGES}])
    return make_recipe(tmp_path, model__lora=LORA, data__path=path, data__eval_path=path)


def get_targets(samples):
    ((_, targets),) = shown(samples)
    return targets


def test_plain_peft_stops_after_the_turn(recipe):
    settings = {"model__lora": LoraConfig(rank=8), "optim__lr": 2e-2, "optim__schedule": "constant"}
    train(changed(recipe, train__epochs=30, checkpoint__every=None, data__eval_path=None, **settings))
    adapter = Path(recipe.output_dir, "final")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    inputs = tokenizer.apply_chat_template(MESSAGES[:3], add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(tokens) == f"four{END}{EOS}"


def test_only_training_samples_get_the_base_stop_token(recipe):
    data = Trainer(recipe).data
    assert get_targets(data.train) == [f"two{END}", f"four{END}{EOS}"]
    assert get_targets(data.evals[recipe.data.path]) == ORIGINAL_TARGETS
    assert data.stop_tokens == [2] and data.duplicates() == {recipe.data.path: 1}


def test_samples_are_unchanged_where_the_token_is_of_no_use(recipe):
    full_data = Trainer(changed(recipe, model__lora=None)).data
    assert get_targets(full_data.train) == ORIGINAL_TARGETS
    for settings in ({"data__train_base_stop": False}, {"batch__max_length": len(full_data.train[0]) - 1}):
        assert get_targets(Trainer(changed(recipe, **settings)).data.train) == ORIGINAL_TARGETS
    GenerationConfig(eos_token_id=[0, 2]).save_pretrained(recipe.model.name)
    assert get_targets(Trainer(recipe).data.train) == ORIGINAL_TARGETS


def test_stored_run_keeps_its_samples(recipe):
    Path(recipe.output_dir, "final").mkdir(parents=True)
    Path(recipe.output_dir, "run.json").write_text(json.dumps({"record": {"recipe": {"data": {}}}}))
    assert get_targets(Trainer(recipe).data.train) == ORIGINAL_TARGETS


def test_base_stop_token_gets_the_extras_of_the_last_target(recipe):
    class WithPositions(Trainer):
        def render(self, record):
            (sample,) = super().render(record)
            return {"input_ids": sample.input_ids, "labels": sample.labels, "position": np.arange(len(sample))}

    (sample,) = WithPositions(recipe, tiny.model(), tiny.tokenizer()).data.train
    assert sample.labels[-2:].tolist() == [2, 0]
    assert sample.extras["position"].tolist() == [*range(len(sample) - 1), len(sample) - 2]
