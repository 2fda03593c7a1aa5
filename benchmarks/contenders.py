"""One contender on one job. `compare.py` starts this: contenders.py DIRECTORY STARTED NAME [OPTION ...]"""

import inspect
import json
import os
import sys
from importlib import import_module
from pathlib import Path

import rewards
import torch
from clock import CUDA, IMPORTED_FILE, Clock, Job, Row
from torch import Tensor
from torch.nn.attention import varlen

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LORA = {"r": 16, "lora_alpha": 32}
PEER_TOKENS = 32768 if CUDA else 1024  # in a micro-batch of unpadded samples; on a CPU, SDPA scores the whole row
PACKED_ROW = 512


def packtune(job: Job, clock: Clock, options: list[str]) -> None:
    """Options are flags, own-loss for a subclass's loss, and no-onednn. Any release can run this."""
    from trainer import Recipe, Trainer
    from trainer.commands.flags import Flags

    torch.backends.mkldnn.enabled = "no-onednn" not in options
    flags = [option for option in options if option not in ("own-loss", "no-onednn")]
    recipe, _ = Flags(Recipe(str(clock.directory / "run")), "", "").parse(job.arguments + flags)

    class Timed(type(Trainer(recipe))):
        def groups(self, steps=None):
            clock.begin()  # DPO's reference is scored on these, and that counts
            yield from super().groups(steps)

        def on_train_start(self, steps):
            if job.teacher and job.test:
                before = self.evaluate()["eval_loss"]
                clock.remark = lambda: f"held-out KL {before:.4f} to {self.evaluate()['eval_loss']:.4f}"
            clock.begin()
            super().on_train_start(steps)

        def on_step_end(self, metrics):
            clock.step(metrics["reward" if job.prompts else "loss"])

        if job.prompts:

            def score(self, answer, record):
                return rewards.reward(job.prompts, answer, record["answer"])

        if "own-loss" in options:

            def token_loss(self, logits, targets):
                normaliser = logits.logsumexp(-1)
                return normaliser - logits.gather(1, targets[:, None])[:, 0] + 1e-6 * normaliser**2

    metrics = Timed(recipe).train()
    if job.classes:
        clock.remark = lambda: f"accuracy {metrics['eval_accuracy']:.2%}"
    clock.report()


def peer_settings(job: Job, clock: Clock, most_rows: int, options: list[str]) -> dict:
    per_step = len(job.steps[0]) // (2 if job.task == "dpo" else 1)
    rows = max(count for count in range(1, most_rows + 1) if per_step % count == 0)
    return {
        "output_dir": str(clock.directory),
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": per_step // rows,
        "learning_rate": job.lr,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "bf16": CUDA or "bf16" in options,
        "use_cpu": not CUDA,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def train_timed(trainer, clock: Clock, own_steps: bool = False) -> None:
    """`own_steps` says that the peer forms other steps than the job's."""
    from transformers import TrainerCallback

    class Watch(TrainerCallback):
        def on_train_begin(self, arguments, state, control, **_):
            clock.steps = state.max_steps
            clock.begin()

        def on_log(self, arguments, state, control, logs, **_):
            if "loss" in logs:
                tokens = int(logs["num_tokens"]) - sum(clock.tokens) if own_steps else None
                clock.step(float(logs["reward" if clock.job.prompts else "loss"]), tokens)

    trainer.add_callback(Watch())
    trainer.train()


def flash(q, k, v, cu_q, cu_k, max_q, max_k, *, scale=None, window_size=(-1, 0), enable_gqa=False) -> Tensor:
    """Causal `varlen_attn` with grouped heads, which torch offers only from 2.12."""
    return torch.ops.aten._flash_attention_forward(q, k, v, cu_q, cu_k, max_q, max_k, 0.0, True, False, scale=scale)[0]


def register_flash() -> str:
    """Stands in for flash-attn, which needs a compiler, with the same kernel as torch ships it."""
    from transformers import AttentionInterface

    last = {}  # all layers get the same positions

    def attend(module, query, key, value, mask, *, position_ids, scaling=None, **_):
        if last.get("positions") is not position_ids:
            starts = (position_ids[0] == 0).nonzero()[:, 0]
            bounds = torch.nn.functional.pad(starts, (0, 1), value=position_ids.shape[1]).int()
            last.update(positions=position_ids, bounds=bounds, longest=int(bounds.diff().max()))
        q, k, v = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
        return flash(q, k, v, last["bounds"], last["bounds"], last["longest"], last["longest"], scale=scaling)[
            None
        ], None

    AttentionInterface.register("varlen", attend)
    return "varlen"


def import_libraries(name: str) -> None:
    """Unsloth must be imported before transformers. It packs only if `varlen_attn` takes grouped heads."""
    if name == "unsloth":
        os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
        if "enable_gqa" not in inspect.signature(varlen.varlen_attn).parameters:
            varlen.varlen_attn = flash
    import_module({"unsloth": "unsloth", "packtune": "trainer.loop"}.get(name, "transformers.trainer"))


def unsloth_model(job: Job, longest: int) -> tuple:
    from unsloth import FastLanguageModel

    model, tokenizer = FastLanguageModel.from_pretrained(
        job.model,
        max_seq_length=longest,
        dtype=torch.bfloat16,
        load_in_4bit=job.quantized,
        full_finetuning=not job.lora,
        use_gradient_checkpointing=False,
    )
    if job.lora:
        model = FastLanguageModel.get_peft_model(
            model, target_modules=PROJECTIONS, use_gradient_checkpointing=False, **LORA
        )
    return model, tokenizer


def stock_model(job: Job, attention: str) -> tuple:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    dtype = torch.bfloat16 if CUDA else torch.float32
    options = {"dtype": dtype, "attn_implementation": attention}
    if job.quantized:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        options["quantization_config"] = nf4
    model = AutoModelForCausalLM.from_pretrained(job.model, **options)
    if job.lora:
        stacks = {name.partition("mlp.")[2] for name, _ in model.named_parameters() if ".experts." in name}
        targets = {"target_modules": "all-linear"}
        if stacks:
            targets = {"target_modules": PROJECTIONS[:4], "target_parameters": sorted(stacks)}
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **targets, **LORA))
    return model, AutoTokenizer.from_pretrained(job.model)


def sft(job: Job, clock: Clock, name: str, options: list[str]) -> None:
    lengths = [len(row["input_ids"]) for row in job.rows]
    if name == "unsloth":
        model, tokenizer = unsloth_model(job, max(lengths))
    else:
        model, tokenizer = stock_model(job, register_flash() if name == "trl-liger" else "sdpa")

    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    unpadded = max(PEER_TOKENS * len(lengths) // sum(lengths), 1)
    row = max(*lengths, PACKED_ROW)
    packed = {
        "packing": True,
        "max_length": row,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": max(sum(lengths) // row // len(job.steps), 1),
    }
    most_rows, own = {
        "trl-defaults": (8, {"max_length": max(lengths), "gradient_checkpointing": True}),
        "trl-padded": (8, {}),
        "trl-flat": (unpadded, {"padding_free": True}),
        "trl-packed": (1, packed),
        "trl-liger": (unpadded, {"padding_free": True, "use_liger_kernel": True}),
        "unsloth": (unpadded, {"padding_free": True, "max_length": max(lengths)}),
    }[name]
    settings = peer_settings(job, clock, most_rows, options) | {"max_length": None, "shuffle_dataset": False} | own
    data = Dataset.from_list(job.rows)
    trainer = SFTTrainer(model, SFTConfig(**settings), train_dataset=data, processing_class=tokenizer)
    train_timed(trainer, clock, own_steps=name == "trl-packed")
    if job.whole:
        trainer.save_model()
        clock.report()


def dpo(job: Job, clock: Clock, options: list[str]) -> None:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class Tokenized(DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    pairs = []
    for chosen, rejected in zip(job.rows[::2], job.rows[1::2], strict=True):
        prompt = next(position for position, label in enumerate(chosen["labels"]) if label != -100)
        answers = {"chosen_ids": chosen["input_ids"][prompt:], "rejected_ids": rejected["input_ids"][prompt:]}
        pairs.append({"prompt_ids": chosen["input_ids"][:prompt], **answers})
    settings = DPOConfig(**peer_settings(job, clock, 1, options), max_length=None)
    train_timed(Tokenized(job.model, args=settings, train_dataset=Dataset.from_list(pairs)), clock)


def classify(job: Job, clock: Clock, options: list[str]) -> None:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

    def labelled(rows: list[Row]) -> list[dict]:
        return [{"input_ids": row["input_ids"], "label": row["labels"][0]} for row in rows]

    settings = peer_settings(job, clock, 32, options)
    if job.whole:
        settings |= {"lr_scheduler_type": "linear", "warmup_steps": 0.1}
    model = AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=job.classes)
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    trainer = Trainer(
        model, TrainingArguments(**settings), train_dataset=labelled(job.rows), processing_class=tokenizer
    )
    train_timed(trainer, clock)
    answers = trainer.predict(labelled(job.test))
    clock.remark = lambda: f"accuracy {(answers.predictions.argmax(-1) == answers.label_ids).mean():.2%}"
    clock.report()


def grpo(job: Job, clock: Clock, options: list[str]) -> None:
    """With transformers' `generate`, not vLLM."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions: list, answer: list[str], **_: object) -> list[float]:
        pairs = zip(completions, answer, strict=True)
        return [rewards.reward(job.prompts, turns[0]["content"], right) for turns, right in pairs]

    settings = peer_settings(job, clock, 4 if CUDA else 1, options)
    settings["per_device_train_batch_size"] *= job.answers
    config = GRPOConfig(
        **settings, shuffle_dataset=False, num_generations=job.answers, max_completion_length=job.max_tokens
    )
    rows = [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in job.records]
    model, tokenizer = stock_model(job, "sdpa")
    train_timed(GRPOTrainer(model, reward, config, Dataset.from_list(rows), processing_class=tokenizer), clock)


def distill(job: Job, clock: Clock, options: list[str]) -> None:
    """GKD on the data's own answers (lmbda 0), with the forward KL (beta 0)."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    model, tokenizer = stock_model(job, "sdpa")
    teacher = AutoModelForCausalLM.from_pretrained(job.teacher, dtype=model.dtype)
    # It holds several copies of all logits, so more rows at once would not fit.
    config = GKDConfig(**peer_settings(job, clock, 2, options), lmbda=0, beta=0, temperature=1, max_length=None)
    collator = DataCollatorForSeq2Seq(tokenizer)
    trainer = GKDTrainer(model, teacher, config, collator, Dataset.from_list(job.rows), processing_class=tokenizer)
    train_timed(trainer, clock)


def main() -> None:
    directory, started, name, *options = sys.argv[1:]
    job = Job(**json.loads(Path(directory, "job.json").read_text()))
    clock = Clock(job, Path(directory), float(started))
    import_libraries(name)
    clock.wait_at_gate(IMPORTED_FILE)
    others = {"packtune": packtune, "trl-dpo": dpo, "transformers": classify, "trl-grpo": grpo, "trl-gkd": distill}
    if name in others:
        others[name](job, clock, options)
    else:
        sft(job, clock, name, options)


if __name__ == "__main__":
    main()
