"""What the trainers are compared on: a recipe for each workload, and the peers that can run it."""

import json
import tempfile
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import rewards
import shapes
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSM8K = "gsm8k_train.jsonl"
STOCK = "stock_toolcall_training.jsonl"
ZAVA = "zava_retail_sft_test.jsonl"
LORA = {"model.lora.rank": 16, "optim.lr": 2e-4}
LONG_RUN = 10_000  # steps


@dataclass(frozen=True)
class Workload:
    """
    Attributes:
        model: A Hugging Face name, or a shape that gets random weights.
        data: A file, the length of random documents, or None for random chats.
        samples: In a step.
        peer_samples: Peers take only so many of each step's, where all would take them too long.
        warm: Steps before the timed ones.
        timed: Steps; None for the whole run.
        tools: Whether it needs a chat template that shows tools.
        prompts: For GRPO, which of `rewards.prompts` are made from the file.
        teacher: Like `model`.
        target: The ratio to the best peer that we aim at; for a whole job, in total time.
        is_whole_job: Whether the run ends with its timed steps and saves its model, and its start-up counts.
        memory_gib: The GPU memory that one contender may use while others load beside it.
    """

    model: str
    data: str | int | None
    samples: int
    peers: tuple[str, ...]
    peer_samples: int | None = None
    warm: int = 1
    timed: int | None = 10
    flags: dict[str, object] = field(default_factory=dict)
    tools: bool = False
    test: str | None = None
    prompts: str | None = None
    teacher: str | None = None
    target: float | None = None
    is_whole_job: bool = False
    memory_gib: float = 36


BANKING = Workload(
    "sentence-transformers/all-MiniLM-L6-v2",
    "banking77_train.csv",
    samples=32,
    peers=("transformers",),
    timed=100,
    flags={"task": "classify", "optim.lr": 3e-4},
)
GRPO = Workload(SMOL, None, samples=4, peers=("trl-grpo",), warm=0)
SHORT_ANSWERS = {"task": "grpo", "optim.lr": 1e-5, "generate.max_tokens": 12}
LONG_ANSWERS = SHORT_ANSWERS | {"generate.max_tokens": 96}
DISTILL = {"task": "distill", "optim.lr": 5e-5}
ON_CPU = {
    "gsm8k": Workload(SMOL, GSM8K, samples=8, peers=("trl-packed",)),
    "gsm8k-lora": Workload(SMOL, GSM8K, samples=4, peers=("trl-flat",), flags=LORA),
    "obqa-gpt2": Workload("distilbert/distilgpt2", "lmflow_text2text_obqa_dev.json", samples=8, peers=("trl-padded",)),
    "stock": Workload(SMOL, STOCK, samples=4, peers=("trl-flat",), warm=0, tools=True),
    "orca": Workload(SMOL, "orca_dpo_validation.jsonl", samples=1, peers=("trl-dpo",), warm=0, flags={"task": "dpo"}),
    "banking77": BANKING,
    "banking77-whole": replace(BANKING, warm=0, timed=None, test="banking77_test.csv"),
    "hybrid-gsm8k": Workload("mid-hybrid", GSM8K, samples=8, peers=("trl-padded",), peer_samples=4),
    "hybrid-stock": Workload("mid-hybrid", STOCK, samples=16, peers=("trl-padded",), peer_samples=1, tools=True),
    "experts-lora": Workload("mid-experts", GSM8K, samples=4, peers=("trl-flat",), flags=LORA),
    "grpo-queues": replace(GRPO, data="banking77_train.csv", prompts="queues", timed=24, flags=SHORT_ANSWERS, target=6),
    "grpo-gsm8k": replace(GRPO, data=GSM8K, prompts="gsm8k", flags=LONG_ANSWERS, target=3.5),
    "distill": Workload(
        SMOL,
        GSM8K,
        samples=4,
        peers=("trl-gkd",),
        flags=DISTILL | {"data.eval_fraction": 0.002},
        teacher="HuggingFaceTB/SmolLM2-360M-Instruct",
        target=2.5,
    ),
    "smoke": Workload("tiny", None, samples=2, peers=("trl-flat",), timed=2),
}
QLORA = LORA | {"model.quantize": "4bit"}
ON_H100 = Workload("qwen3-0.6b", None, samples=16, peers=("unsloth",), warm=7, flags=LORA)
BOTH_PEERS = ("unsloth", "trl-liger")
ON_GPU = {
    "0.6b-job": replace(ON_H100, samples=8, warm=10, timed=90, is_whole_job=True, target=2),
    "qwen-4k": replace(ON_H100, samples=8, timed=30, peers=BOTH_PEERS, memory_gib=28, target=4),
    "8b-qlora": replace(ON_H100, model="llama-8b", flags=QLORA, memory_gib=66, target=1.3),
    "1.7b-grpo": replace(
        GRPO, model="smollm2-1.7b", prompts="sums", samples=8, warm=6, flags=LONG_ANSWERS | LORA, target=5
    ),
    "1b-full": replace(ON_H100, model="llama-1b", timed=20, peers=BOTH_PEERS, flags={}, target=1.25),
    "qwen3.5": replace(ON_H100, model="qwen3.5-0.8b", timed=20, target=1.5),
    "8b-lora": replace(ON_H100, model="llama-8b", memory_gib=66, target=1.15),
    "qwen-16k": replace(ON_H100, samples=32, timed=20, memory_gib=44, target=1.4),
    "1b-32k": replace(ON_H100, model="llama-1b", data=32768, samples=1, memory_gib=66, target=1.15),
    "zava": replace(
        ON_H100, model="llama-1b", data=ZAVA, samples=32, peer_samples=4, tools=True, memory_gib=66, target=2.2
    ),
    "experts": replace(ON_H100, model="qwen3-30b-a3b-quarter", peers=BOTH_PEERS, memory_gib=66, target=1.5),
    "0.6b-distill": replace(ON_H100, samples=8, peers=("trl-gkd",), flags=DISTILL, teacher="qwen3-1.7b"),
    "8b-256k": Workload("llama-8b", 262144, samples=1, peers=(), flags=LORA),
}
WORKLOADS = ON_CPU | ON_GPU


def arguments(workload: Workload, data: Path, scratch: Path) -> list[str]:
    """Everything that is not named here keeps its default."""
    flags = {
        "model.name": model_folder(workload.model, scratch),
        "data.path": _data_file(workload, data, scratch),
        "batch.samples_per_step": workload.samples,
        "log.examples": 0,
    }
    if workload.teacher:
        flags["distill.teacher"] = model_folder(workload.teacher, scratch)
    if workload.tools:
        flags["data.chat_template"] = Path(find_spec("trl").origin).parent / "chat_templates" / "qwen2_5.jinja"
    if workload.test:
        flags["data.eval_path"] = data / workload.test
    if workload.timed:
        # A run that warms up is the start of a long one, so that model.compile auto decides as it would there.
        is_long_run = workload.warm > 1 and not workload.is_whole_job
        flags["train.max_steps"] = LONG_RUN if is_long_run else workload.warm + workload.timed
        flags["optim.schedule"] = "constant"
        flags["optim.warmup"] = 0
    return [f"--{name}={value}" for name, value in (flags | workload.flags).items()]


def model_folder(name: str, scratch: Path) -> str:
    if name not in shapes.SHAPES:
        return name
    if not (scratch / name).exists():
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            AutoModelForCausalLM.from_config(shapes.config(name), dtype=torch.bfloat16).save_pretrained(scratch / name)
        torch.cuda.empty_cache()  # the contenders need the whole card
        AutoTokenizer.from_pretrained(SMOL).save_pretrained(scratch / name)
    return str(scratch / name)


def _data_file(workload: Workload, data: Path, scratch: Path) -> Path:
    given = data / workload.data if isinstance(workload.data, str) else None
    if not workload.prompts:
        return given or _random_data(workload, scratch)
    path = Path(tempfile.mkdtemp(dir=scratch), "prompts.jsonl")
    path.write_text("\n".join(map(json.dumps, rewards.prompts(workload.prompts, given))))
    return path


def _random_data(workload: Workload, scratch: Path) -> Path:
    """Chats have log-normal lengths with a median of 350, and their last 60% is trained."""
    random = np.random.default_rng(0)
    count = workload.samples * (workload.warm + workload.timed)
    lengths = [workload.data] * count if workload.data else random.lognormal(np.log(350), 0.9, count).clip(16, 4096)
    path = Path(tempfile.mkdtemp(dir=scratch), "random.jsonl")
    with path.open("w") as file:
        for length in map(int, lengths):
            ids = random.integers(100, 49000, length).tolist()
            prompt = 0 if workload.data else length * 2 // 5
            print(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}), file=file)
    return path
