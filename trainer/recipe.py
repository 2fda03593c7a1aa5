"""Every setting of a run, as frozen dataclasses that check themselves. Imports nothing heavy."""

import math
import os
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from typing import Any, ClassVar, Literal, get_args, get_origin

from trainer.errors import UserError

Mode = Literal["pack", "pad_to_max", "pad_to_longest", "blocks"]
TrainOn = Literal["assistant", "last", "all"]
Paths = str | tuple[str, ...] | None

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")


def require(holds: object, problem: str) -> None:
    if not holds:
        raise UserError(problem)


class Section:
    """Checks choices and signs, and stores paths as text and lists as tuples."""

    __dataclass_fields__: ClassVar[dict[str, Field]]

    def listed(self, name: str) -> None:
        if isinstance(getattr(self, name), str):
            object.__setattr__(self, name, (getattr(self, name),))

    def check(self, prefix: str, positive: str = "", not_negative: str = "") -> None:
        """`positive` and `not_negative` name numeric fields, with spaces between them."""
        for entry in fields(self):
            name = prefix + entry.name
            value = _plain(getattr(self, entry.name))
            object.__setattr__(self, entry.name, value)
            kinds = (entry.type,) if get_origin(entry.type) is Literal else (entry.type, *get_args(entry.type))
            choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
            section = next((kind for kind in kinds if isinstance(kind, type) and is_dataclass(kind)), None)
            if section and not (value is None and type(None) in kinds):
                require(isinstance(value, section), f"{name} is {value!r}; give a {section.__name__}.")
            if value is None or value in choices:
                continue
            if entry.name in (*positive.split(), *not_negative.split()):
                whole = int in kinds and float not in kinds
                _check_number(name, value, whole, positive=entry.name in positive.split())
            elif choices and not (bool in kinds and isinstance(value, bool)):
                options = [*choices, "true", "false"] if bool in kinds else choices
                raise UserError(f"{name} is {value!r}; choose from {', '.join(options)}.")


def _check_number(name: str, value: Any, whole: bool, positive: bool) -> None:
    numeric = isinstance(value, int) or (not whole and isinstance(value, float) and math.isfinite(value))
    wanted = f"{'a whole number' if whole else 'a number'} {'above 0' if positive else 'of 0 or more'}"
    require(numeric and (value > 0 if positive else value >= 0), f"{name} is {value!r}; give {wanted}.")


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@dataclass(frozen=True)
class LoraConfig(Section):
    """Low-rank adapters.

    Args:
        rank: The adapters' inner size.
        alpha: Updates are scaled by alpha / rank. Default: twice the rank.
        targets: Names of the layers to adapt. Default: the language model's linear layers and routed experts.
        dropout: Dropout on the adapters' input.
    """

    rank: int = 16
    alpha: float | None = None
    targets: str | tuple[str, ...] = "all-linear"
    dropout: float = 0.0

    def __post_init__(self) -> None:
        self.check("model.lora.", positive="rank alpha", not_negative="dropout")
        require(self.dropout < 1, f"model.lora.dropout is {self.dropout}; give a number below 1.")


@dataclass(frozen=True)
class ModelConfig(Section):
    """The model, and how it runs.

    Args:
        name: A Hugging Face model name or folder, or an adapter's folder to continue that adapter on its base.
        revision: A branch, tag or commit of that model.
        tokenizer: A tokenizer name, folder or preset. Default: the model's.
        add_tokens: Tokens to add to the vocabulary.
        precision: auto is bf16 on GPUs that have it, scaled fp16 on older ones, and fp32 on CPU.
        lora: Train adapters instead of all weights; any --model.lora.* flag (rank, alpha, targets) turns it on.
        freeze: Patterns of parameter names that do not train, such as embed_tokens or layers.0.*.
        train_towers: Train the vision tower and its projector too; with LoRA, through adapters.
        image_processor: Settings that replace the image processor's own, such as {do_image_splitting: false}.
        image_background: Discard transparency, as transformers does when it loads an image, or composite on white.
        picture_cache_gib: Host memory on each rank for a frozen tower's outputs, which later epochs use again.
        quantize: Hold the frozen weights in 4 or 8 bits (QLoRA).
        activation_checkpointing: Recompute layers in the backward pass; auto recomputes as few as fit.
        compile: Compile the layers and the loss; auto does on CUDA, if that saves more time than it takes.
        cuda_graphs: Replay training passes and decoding steps as CUDA graphs; auto does where launches limit the speed.
        memory_limit_gib: Memory to plan for on each device. Default: the device's.
        balance_loss: Weight of a mixture of experts' balance loss. Default: as the model's config has it.
        trust_remote_code: Run code from the model's repository.
        use_export_settings: If name is an export, use the settings that it was trained with as defaults.
    """

    name: str | None = None
    revision: str | None = None
    tokenizer: str | None = None
    add_tokens: str | tuple[str, ...] = ()
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    lora: LoraConfig | None = None
    freeze: str | tuple[str, ...] = ()
    quantize: Literal["4bit", "8bit"] | None = None
    activation_checkpointing: Literal["auto"] | bool = "auto"
    compile: Literal["auto"] | bool = "auto"
    memory_limit_gib: float | None = None
    balance_loss: float | None = None
    trust_remote_code: bool = False
    train_towers: bool = False
    image_processor: dict[str, Any] | None = None
    picture_cache_gib: float = 4.0
    cuda_graphs: Literal["auto"] | bool = "auto"
    image_background: Literal["none", "white"] = "none"
    use_export_settings: bool = True

    def __post_init__(self) -> None:
        self.listed("add_tokens")
        self.listed("freeze")
        self.check("model.", positive="memory_limit_gib", not_negative="balance_loss picture_cache_gib")
        require(not (self.quantize and self.precision == "fp8"), "Choose model.quantize or model.precision fp8.")
        self.check_frozen_weights(has_adapter=bool(self.name))  # `Trainer` checks again, once the name is resolved

    def check_frozen_weights(self, has_adapter: bool) -> None:
        adapters = self.lora or has_adapter
        require(adapters or not self.quantize, "model.quantize freezes the weights; add --model.lora.rank 16.")
        require(adapters or self.precision != "fp8", "model.precision fp8 is for frozen weights; add model.lora.")


@dataclass(frozen=True)
class DataConfig(Section):
    """What to train on.

    Args:
        path: A file, folder, glob or Hub data set, or a list of them.
        weights: For each path, how many times an epoch sees it (0.5 is a new half each epoch).
        eval_path: Evaluation data, like path. Each entry gets its own loss.
        eval_fraction: The share of each path's records to hold out for evaluation.
        eval_duplicates: Keep all copies of a record on one side of the eval_fraction split, or assign each separately.
        columns: Our column names mapped to yours, such as {question: Frage, answer: meta.Antwort}.
        header: Names for the columns of tables that have no header row, such as [label, text].
        documents: Read a .txt or .md file as one document, or as one a line. Default: file, unless it is a table.
        encoding: The text files' encoding.
        system: A system prompt for conversations that have none.
        chat_template: A Jinja file that replaces the tokenizer's chat template, or ours: plain or chatml.
        train_on: Train every answer, the last answer, or all tokens.
        bad_records: Stop at a bad record, or skip and list it.
        ambiguous: Stop at data that has two possible interpretations, or accept the literal one.
        image_root: The directory that relative image paths start from. Default: the data file's.
        train_base_stop: With LoRA, also train the base model's stop token after a last turn that ends on another.
    """

    path: Paths = None
    weights: tuple[float, ...] | None = None
    eval_path: Paths = None
    eval_fraction: float = 0.0
    columns: dict[str, str] | None = None
    header: tuple[str, ...] | None = None
    documents: Literal["file", "line"] | None = None
    encoding: str = "utf-8"
    system: str | None = None
    chat_template: str | None = None
    train_on: TrainOn = "assistant"
    bad_records: Literal["error", "skip"] = "error"
    eval_duplicates: Literal["grouped", "independent"] = "grouped"
    ambiguous: Literal["error", "accept"] = "error"
    image_root: str | None = None
    train_base_stop: bool = True

    def __post_init__(self) -> None:
        self.listed("header")
        self.check("data.", not_negative="eval_fraction")
        require(self.eval_fraction < 1, f"data.eval_fraction is {self.eval_fraction}; give a share below 1.")
        require(not (self.eval_path and self.eval_fraction), "Set data.eval_path or data.eval_fraction, not both.")
        if self.weights is not None:
            require(all(0 < weight < math.inf for weight in self.weights), "data.weights must all be above 0.")

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path or ()

    def check_weights(self) -> None:
        """Apart from the other checks, since flags may still add the paths to a recipe that has weights."""
        if self.weights is not None:
            counts = f"data.weights has {len(self.weights)} entries and data.path {len(self.paths)}"
            require(len(self.weights) == len(self.paths), f"{counts}; give one for each.")

    @property
    def eval_paths(self) -> tuple[str, ...]:
        return (self.eval_path,) if isinstance(self.eval_path, str) else self.eval_path or ()


@dataclass(frozen=True)
class BatchConfig(Section):
    """How samples become steps and rows.

    Args:
        mode: How samples are laid into rows.
        max_length: The most tokens in a sample. Default: the longest sample, up to the model's context.
        overlong: What happens to a longer sample. Default: plain text is split, anything else truncated.
        samples_per_step: Samples (for DPO, pairs) in an optimizer step, over all devices.
        tokens_per_device: The most tokens that a device runs at once.
        pad_to_multiple_of: Round row lengths up to a multiple of this.
        share_prefixes: In pack mode, run a prefix common to several samples once, where that is exact.
    """

    mode: Mode = "pack"
    max_length: int | None = None
    overlong: Literal["truncate", "drop", "split", "error"] | None = None
    samples_per_step: int = 32
    tokens_per_device: int | Literal["auto"] = "auto"
    pad_to_multiple_of: int | None = None
    share_prefixes: bool = True

    def __post_init__(self) -> None:
        self.check("batch.", positive="max_length samples_per_step tokens_per_device pad_to_multiple_of")
        require(self.max_length != 1, "batch.max_length is 1, which leaves nothing to predict; give 2 or more.")


@dataclass(frozen=True)
class OptimConfig(Section):
    """AdamW and its schedule.

    Args:
        lr: The peak learning rate. Default: 2e-5 (classify 5e-5, DPO 1e-6), and ten times that with LoRA.
        betas: AdamW's decay rates. Default: 0.9 and 0.999 (classify 0.98).
        weight_decay: Applies to matrices, not to norms and biases.
        schedule: How the rate falls after the warm-up.
        warmup: Warm-up steps, or below 1 their share of the run.
        max_grad_norm: Clip the gradient to this norm; 0 turns clipping off.
        bits: Bits for each of AdamW's moments.
    """

    lr: float | None = None
    betas: tuple[float, float] | None = None
    weight_decay: float = 0.0
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float = 0.1
    max_grad_norm: float | None = 1.0
    bits: int = 32

    def __post_init__(self) -> None:
        self.check("optim.", not_negative="lr weight_decay warmup max_grad_norm")
        valid = self.betas is None or (len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas))
        require(valid, f"optim.betas is {self.betas}; give two numbers from 0 to below 1.")
        require(self.bits in (8, 32), f"optim.bits is {self.bits}; choose from 32, 8.")


@dataclass(frozen=True)
class TrainConfig(Section):
    """How long to train, and when to evaluate.

    Args:
        epochs: Passes over the data. Default: 1 (classify 3), or as many as max_steps takes.
        max_steps: Stop after this many steps.
        eval_every: Steps between evaluations. A run with evaluation data always ends with one.
        loss_average: Give each target token the same weight, or each sample.
        patience: Stop after this many evaluations without a new best.
        score: Generate an answer for each evaluation record, and compare its text, last number or tool call.
        best_by: The metric that keep_best and patience follow, such as eval_score. Default: eval_loss.
    """

    epochs: float | None = None
    max_steps: int | None = None
    eval_every: int | None = None
    loss_average: Literal["token", "sample"] = "token"
    patience: int | None = None
    score: Literal["exact", "number", "tool_call"] | None = None
    best_by: str | None = None

    def __post_init__(self) -> None:
        self.check("train.", positive="epochs max_steps eval_every patience")
        require(self.eval_every or not self.patience, "train.patience counts evaluations; set train.eval_every too.")


@dataclass(frozen=True)
class ParallelConfig(Section):
    """How ranks share the work.

    Args:
        sequence: Ranks that share each row.
        sharding: ddp copies the model to every rank, fsdp splits it; auto splits it when a copy is too large.
    """

    sequence: int = 1
    sharding: Literal["auto", "ddp", "fsdp"] = "auto"

    def __post_init__(self) -> None:
        self.check("parallel.", positive="sequence")


@dataclass(frozen=True)
class CheckpointConfig(Section):
    """When to save.

    Args:
        every: Steps between checkpoints.
        every_minutes: Minutes between checkpoints.
        keep: How many of the newest checkpoints to keep.
        keep_best: Also keep the checkpoint that is best by train.best_by.
    """

    every: int | None = None
    every_minutes: float | None = 15.0
    keep: int = 2
    keep_best: bool = True

    def __post_init__(self) -> None:
        self.check("checkpoint.", positive="every every_minutes keep")


@dataclass(frozen=True)
class LogConfig(Section):
    """What a run shows.

    Args:
        trackers: Any of tensorboard, wandb and mlflow.
        examples: Evaluation prompts that the report answers before and after training.
    """

    trackers: str | tuple[str, ...] = ()
    examples: int = 3

    def __post_init__(self) -> None:
        self.listed("trackers")
        self.check("log.", not_negative="examples")
        for name in self.trackers:
            known = name in ("tensorboard", "wandb", "mlflow")
            require(known, f"log.trackers has {name!r}; choose from tensorboard, wandb, mlflow.")


@dataclass(frozen=True)
class GenerateConfig(Section):
    """How the model writes answers.

    Args:
        max_tokens: The most tokens in an answer.
        temperature: 0 is greedy. Default: greedy for evaluation, predict and chat, and 1 for answers that are trained.
    """

    max_tokens: int = 512
    temperature: float | None = None

    def __post_init__(self) -> None:
        self.check("generate.", positive="max_tokens", not_negative="temperature")


@dataclass(frozen=True)
class DpoConfig(Section):
    """Settings of task=dpo.

    Args:
        beta: How strongly the model is held to its starting point.
    """

    beta: float = 0.1

    def __post_init__(self) -> None:
        self.check("dpo.", positive="beta")


@dataclass(frozen=True)
class ClassifyConfig(Section):
    """Settings of task=classify.

    Args:
        balance: Weigh rare classes up in the loss, so that each class counts the same.
    """

    balance: bool = False

    def __post_init__(self) -> None:
        self.check("classify.")


@dataclass(frozen=True)
class GrpoConfig(Section):
    """Settings of task=grpo.

    Args:
        answers: Answers sampled for each prompt.
        beta: The weight of the KL term that holds the model to its starting point.
    """

    answers: int = 8
    beta: float = 0.0

    def __post_init__(self) -> None:
        self.check("grpo.", positive="answers", not_negative="beta")
        require(self.answers > 1, "grpo.answers is 1, which leaves nothing to compare; give 2 or more.")


@dataclass(frozen=True)
class DistillConfig(Section):
    """Settings of task=distill.

    Args:
        teacher: The Hugging Face model name or folder to learn from.
        on_policy: Train on the student's own answers instead of the data's.
    """

    teacher: str | None = None
    on_policy: bool = False

    def __post_init__(self) -> None:
        self.check("distill.")


@dataclass(frozen=True)
class Recipe(Section):
    """A whole run.

    Args:
        output_dir: Where the run writes. Running again with the same folder continues the run.
        seed: Seeds the data order, new weights and dropout.
        task: The objective: sft (supervised fine-tuning), dpo (preferences), grpo (rewards), distill (a teacher),
            classify, regress (a number for a text), or the name of your own task.
        trainer_class: The Trainer subclass of a run, which sets this in its recipe.yaml. --config requires that class.
    """

    output_dir: str = "runs/default"
    seed: int = 0
    task: str = "sft"
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    generate: GenerateConfig = field(default_factory=GenerateConfig)
    dpo: DpoConfig = field(default_factory=DpoConfig)
    classify: ClassifyConfig = field(default_factory=ClassifyConfig)
    grpo: GrpoConfig = field(default_factory=GrpoConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    trainer_class: str | None = None

    def __post_init__(self) -> None:
        self.check("", not_negative="seed")
        cannot = f"{self.unshardable} cannot be sharded; use parallel.sharding ddp."
        require(not (self.parallel.sharding == "fsdp" and self.unshardable), cannot)
        if self.data.chat_template == "chatml":  # a base model must learn the template's tokens, as any new ones
            tokens = tuple(dict.fromkeys((*self.model.add_tokens, *CHATML_TOKENS)))
            object.__setattr__(self, "model", replace(self.model, add_tokens=tokens))

    @property
    def unshardable(self) -> str | None:
        """The setting, if any, that rules FSDP out."""
        settings = {
            "model.quantize": self.model.quantize,
            "model.precision fp8": self.model.precision == "fp8",
            "optim.bits 8": self.optim.bits == 8,
        }
        return next((name for name, chosen in settings.items() if chosen), None)
