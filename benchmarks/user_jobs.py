"""Users' commands on small random models: train, resume, export, evaluate and predict, for each task and family."""

import json
import sys
from pathlib import Path

import workloads

ROOT = Path(__file__).parent.parent
RECORD_COUNT = 96
LORA = ("--model.lora.rank=16",)
GRAPHS = ("--model.cuda_graphs=true",)
TWO_RANKS = ("-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "-m", "trainer", "train")
LORA_RECIPE = ("-m", "accelerate.commands.launch", "--num_processes=1", str(ROOT / "recipes" / "lora.py"))

Command = list[str]


def write_datasets(source: Path, scratch: Path) -> dict[str, Path]:
    """Writes GSM8K's first records in each task's format."""
    records = [json.loads(line) for line in source.read_text().splitlines()[:RECORD_COUNT]]
    datasets = {
        "completions": records,
        "pairs": [{"prompt": r["question"], "chosen": r["answer"], "rejected": r["answer"][::-1]} for r in records],
        "labels": [{"text": r["question"], "label": "price" if "$" in r["question"] else "count"} for r in records],
    }
    for name, rows in datasets.items():
        (scratch / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {name: scratch / f"{name}.jsonl" for name in datasets}


def build_jobs(data: Path, scratch: Path, rehearsal: bool) -> dict[str, list[Command]]:
    """Returns each job's commands, which run in order."""
    datasets = write_datasets(data / workloads.GSM8K, scratch)
    teacher = workloads.model_folder("tiny-experts", scratch)

    def build_job(
        name: str, shape: str, dataset: str, *flags: str, launcher: tuple[str, ...] = ("-m", "trainer", "train")
    ) -> tuple[str, list[Command]]:
        run = scratch / "runs" / name
        train = [*launcher, f"--model.name={workloads.model_folder(shape, scratch)}", f"--output_dir={run}", *flags]
        train += [f"--data.path={datasets[dataset]}", "--data.eval_fraction=0.1", "--batch.samples_per_step=4"]
        train += [] if dataset == "labels" else ["--generate.max_tokens=24"]
        use = [f"--model.name={run / 'exported'}", f"--data.path={datasets[dataset]}", f"--output_dir={run}-use"]
        merge = ["--merge"] if LORA[0] in flags else []
        commands = [
            [*train, "--train.max_steps=3"],
            [*train, "--train.max_steps=5"],
            ["-m", "trainer", "export", f"--output_dir={run}", f"--to={run / 'exported'}", *merge],
            ["-m", "trainer", "evaluate", *use],
            ["-m", "trainer", "predict", *use, f"--to={run / 'predictions.jsonl'}"],
        ]
        return name, [[sys.executable, *command] for command in commands]

    shape = "tiny" if rehearsal else "smollm2-135m"
    jobs = [
        build_job("lora-recipe", shape, "completions", *LORA, *GRAPHS, "--train.score=number", launcher=LORA_RECIPE),
        build_job("qlora", "tiny", "completions", *LORA, *GRAPHS, "--model.quantize=4bit"),
        build_job("fp16", "tiny", "completions", *GRAPHS, "--model.precision=fp16"),
        build_job("two-ranks", "tiny", "completions", *GRAPHS, "--parallel.sequence=2", launcher=TWO_RANKS),
        build_job("hybrid", "tiny-hybrid", "completions", *LORA, *GRAPHS),
        build_job("experts", "tiny-experts", "completions", *LORA, *GRAPHS),
        build_job("dpo", "tiny", "pairs", *GRAPHS, "--task=dpo"),
        build_job("grpo", "tiny", "completions", *LORA, *GRAPHS, "--task=grpo", "--train.score=number"),
        build_job("distill", "tiny", "completions", *GRAPHS, "--task=distill", f"--distill.teacher={teacher}"),
        build_job("classify", "tiny", "labels", *GRAPHS, "--task=classify"),
    ]
    return dict(jobs)
