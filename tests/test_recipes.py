"""Every shipped recipe, and the ways of launching one."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import exact
import psutil
import pytest
import seeing
import test_classify
import test_dpo
import tiny
from datasets import Dataset
from ranks import free_port
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer import Recipe, Trainer

RECIPES = Path(__file__).parent.parent / "recipes"
ORDERS = RECIPES / "examples" / "orders.jsonl"


def flags(folder, name="sft", **more):
    model, data = tiny.save(folder / "model"), ORDERS
    if name == "classify":
        test_classify.build("bert").bert.save_pretrained(model := folder / "bert")
        test_classify.tokenizer().save_pretrained(model)
    if name in ("classify", "dpo"):
        data = exact.recipe(folder, {"classify": test_classify.ROWS, "dpo": test_dpo.PAIRS}[name]).data.path
    if name == "kto":
        rows = [{"prompt": pair["prompt"], "completion": pair["chosen"], "label": True} for pair in test_dpo.PAIRS]
        data = exact.recipe(folder, rows).data.path
    if name == "pictures":
        model = seeing.save("smolvlm", folder / "seeing")
        runpy.run_path(str(RECIPES / "examples" / "circles.py"))["write"](data := folder / "circles.jsonl", 4, seed=0)
    if name == "distill":
        more["distill.teacher"] = tiny.save(folder / "teacher", hidden_size=48)
    given = {
        "model.name": model,
        "data.path": data,
        "output_dir": folder / "run",
        "train.max_steps": 3,
        "optim.lr": 1e-2,
    }
    return [f"--{key}={value}" for key, value in (given | {"batch.samples_per_step": 9} | more).items()]


def run(monkeypatch, name, arguments):
    monkeypatch.setattr(sys, "argv", [f"{name}.py", *arguments])
    runpy.run_path(str(RECIPES / f"{name}.py"), run_name="__main__")


def losses(folder):
    return [line["loss"] for line in exact.logged(folder) if "loss" in line]


@pytest.mark.parametrize("name", sorted({path.stem for path in RECIPES.glob("*.py")} - {"long_context"}))
def test_a_recipe_trains(tmp_path, monkeypatch, name):
    run(monkeypatch, name, flags(tmp_path, name))
    steps = [line for line in exact.logged(tmp_path) if "loss" in line]
    assert "reward" in steps[2] if name == "grpo" else steps[2]["loss"] < steps[0]["loss"]
    assert {"step", "grad_norm", "lr", "tokens", "computed_tokens", "tokens_per_second"} < set(steps[0])
    assert list((tmp_path / "run" / "final").glob("*.safetensors"))


@pytest.fixture
def alone(tmp_path_factory, monkeypatch):
    run(monkeypatch, "sft", flags(folder := tmp_path_factory.mktemp("alone"), **{"optim.schedule": "constant"}))
    return losses(folder)


def test_accelerate_launches_two_sequence_ranks(tmp_path, alone):
    launch = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {free_port()}".split()
    command = [sys.executable, "-m", "accelerate.commands.launch", *launch, RECIPES / "long_context.py"]
    done = subprocess.run([*command, *flags(tmp_path), "--optim.schedule=constant"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("on 2 ranks (replicated, sequence 2)") == 1
    assert losses(tmp_path) == pytest.approx(alone, rel=1e-4)


def test_accelerate_launch_leaves_a_cpu_run_its_cores(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    script = tmp_path / "threads.py"
    script.write_text("import torch, trainer.parallel.mesh as mesh; mesh.connect(); print(torch.get_num_threads())")
    threads = subprocess.check_output([sys.executable, "-m", "accelerate.commands.launch", script])
    assert int(threads) == min(psutil.cpu_count(logical=False), len(os.sched_getaffinity(0)))


def test_an_accelerate_config_with_fsdp_and_mixed_precision(tmp_path, alone):
    launch = "--use_fsdp --fsdp_version 2 --mixed_precision bf16 --num_processes 2"
    launch += f" --main_process_ip 127.0.0.1 --main_process_port {free_port()}"
    command = [sys.executable, "-m", "accelerate.commands.launch", *launch.split(), RECIPES / "sft.py"]
    done = subprocess.run([*command, *flags(tmp_path), "--optim.schedule=constant"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "in bfloat16 on 2 ranks (FSDP" in done.stderr
    assert losses(tmp_path) == pytest.approx(alone, rel=1e-2)


def test_two_nodes_train_and_resume(tmp_path, alone):
    for steps in (2, 3):
        more = {"train.max_steps": steps, "parallel.sharding": "fsdp", "optim.schedule": "constant"}
        launch = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}".split()
        train = ["-m", "trainer", *flags(tmp_path, **more)]
        nodes = [subprocess.Popen([sys.executable, *launch, f"--node-rank={node}", *train]) for node in (0, 1)]
        assert [node.wait(300) for node in nodes] == [0, 0]
    assert losses(tmp_path) == pytest.approx(alone, rel=1e-4)


def test_ready_objects_in_a_notebook_and_a_model_that_answers_and_stops(tmp_path):
    class Until(Trainer):
        def on_step_end(self, metrics):
            metrics["doubled"] = 2 * metrics["loss"]
            return metrics["loss"] < 0.05

    data = Dataset.from_list([{"question": "Hello", "answer": "It is one"}, {"question": "What", "answer": "two"}])
    recipe = exact.changed(Recipe(tmp_path / "run"), optim__lr=1e-2, train__max_steps=200, optim__warmup=0)
    last = Until(recipe, tiny.model(), tiny.tokenizer(), data, data).train()
    assert last["step"] < 200 and last["eval_loss"] < 0.05
    assert json.dumps(exact.logged(tmp_path)[-2]).count("doubled") == 1

    model, tokenizer = (
        auto.from_pretrained(tmp_path / "run" / "final") for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "It is one<|im_end|>"
