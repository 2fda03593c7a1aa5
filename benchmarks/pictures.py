"""packtune and TRL on drawn pictures: SmolVLM, LoRA on the language layers, each picture asked about twice.

    python benchmarks/pictures.py
    python benchmarks/pictures.py --alike --steps 3

Each reads the files itself, in a process of its own. All steps are timed, the first too: packtune shuffles, so it
meets most pictures early, and leaving that step out would flatter it.
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from clock import CUDA, peak_bytes
from PIL import Image

CIRCLES = Path(__file__).parent.parent / "recipes" / "examples" / "circles.py"
SAMPLES = 8
LORA = {"r": 16, "lora_alpha": 32, "target_modules": r".*text_model.*_proj"}
LR = 2e-4


class Watch:
    def __init__(self) -> None:
        self.started = time.time()
        self.marks: list[float] = []
        self.losses: list[float] = []

    def mark(self, loss: float | None = None) -> None:
        if CUDA:
            torch.cuda.synchronize()
        self.marks.append(time.time())
        self.losses += [] if loss is None else [loss]


def packtune(data: Path, options: argparse.Namespace, watch: Watch) -> None:
    from trainer import BatchConfig, DataConfig, LoraConfig, ModelConfig, OptimConfig, Recipe, TrainConfig, Trainer

    class Timed(Trainer):
        def on_train_start(self, steps):
            watch.mark()

        def on_step_end(self, metrics):
            watch.mark(metrics["loss"])

    recipe = Recipe(
        output_dir=str(data.parent / "packtune"),
        model=ModelConfig(options.model, lora=LoraConfig(), image_processor={"do_image_splitting": options.tiles}),
        data=DataConfig(str(data)),
        batch=BatchConfig(samples_per_step=SAMPLES),
        optim=OptimConfig(lr=LR, schedule="constant", warmup=0),
        train=TrainConfig(epochs=options.epochs),
    )
    Timed(recipe).train()


def trl(data: Path, options: argparse.Namespace, watch: Watch) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoProcessor, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Timed(TrainerCallback):
        def on_train_begin(self, *_, **__):
            watch.mark()

        def on_log(self, arguments, state, control, logs, **_):
            if "loss" in logs:
                watch.mark(float(logs["loss"]))

    rows = [
        {
            "images": [Image.open(data.with_name(name)) for name in record["images"]],
            "prompt": [{"role": "user", "content": record["question"]}],
            "completion": [{"role": "assistant", "content": record["answer"]}],
        }
        for record in map(json.loads, data.read_text().splitlines())
    ]
    settings = SFTConfig(
        str(data.parent / "trl"),
        per_device_train_batch_size=SAMPLES,
        learning_rate=LR,
        lr_scheduler_type="constant",
        num_train_epochs=options.epochs,
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        max_length=None,
        bf16=CUDA,
        use_cpu=not CUDA,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    SFTTrainer(
        options.model,
        settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoProcessor.from_pretrained(options.model, do_image_splitting=options.tiles),
        peft_config=LoraConfig(**LORA),
        callbacks=[Timed()],
    ).train()


CONTENDERS = {"packtune": packtune, "trl": trl}


def run_one(options: argparse.Namespace) -> None:
    watch = Watch()
    CONTENDERS[options.contender](options.data, options, watch)
    result = {
        "step": (watch.marks[-1] - watch.marks[0]) / len(watch.losses),
        "start": watch.marks[0] - watch.started,
        "gib": peak_bytes() / 2**30,
        "losses": watch.losses,
    }
    options.data.with_name(f"{options.contender}.json").write_text(json.dumps(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    add("--steps", type=int, default=10, help="in an epoch")
    add("--epochs", type=int, default=1)
    add("--alike", action="store_true", help="circles in fixed places, so that there are only 12 kinds of picture")
    add("--tiles", action="store_true", help="17 tiles for a picture, which is the processor's default")
    add("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    add("--data", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        return run_one(options)

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "train.jsonl")
        runpy.run_path(str(CIRCLES))["write"](data, options.steps * SAMPLES // 2, seed=0, vary=not options.alike)
        for name in CONTENDERS:
            subprocess.run([sys.executable, *sys.argv, "--contender", name, "--data", data], check=True)
            results[name] = json.loads(data.with_name(f"{name}.json").read_text())
    print("| trainer | s a step | × TRL | peak GiB | before the first step, s | first and last loss |")
    print("|---" * 6 + "|")
    for name, result in results.items():
        ratio = results["trl"]["step"] / result["step"]
        losses = f"{result['losses'][0]:.2f}, {result['losses'][-1]:.2f}"
        print(
            f"| {name} | {result['step']:.2f} | {ratio:.2f} | {result['gib']:.2f} | {result['start']:.0f} | {losses} |"
        )


if __name__ == "__main__":
    main()
