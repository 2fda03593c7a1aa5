"""What `accelerate launch` asks for through the environment: honoured or refused, never ignored."""

import math
import os
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

import psutil
import torch
from accelerate.utils import patch_environment

from trainer.recipe import Recipe, require

REFUSED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed; use --parallel.sharding fsdp",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM; use --parallel.sharding fsdp",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config; use --parallel.sequence and --parallel.sharding",
    "FSDP_OFFLOAD_PARAMS": "parameters offloaded to the host; use more devices, LoRA or --model.quantize",
    "FSDP_IGNORED_MODULES": "modules left out of FSDP; all are sharded",
}


def _setting(name: str) -> str:
    value = os.environ.get(name, "").lower()
    return "" if value in ("false", "no", "none") else value


def as_launched(recipe: Recipe) -> Recipe:
    for name, cure in REFUSED.items():
        require(not _setting(name), f"The accelerate config asks for {cure}. Remove that setting ({name}).")
    model = recipe.model
    parallel = recipe.parallel
    if precision := _setting("ACCELERATE_MIXED_PRECISION"):
        clash = f"The accelerate config asks for {precision} and model.precision for {model.precision}; drop one."
        require(model.precision in ("auto", precision), clash)
        model = replace(model, precision=precision)  # type: ignore[arg-type]
    if _setting("ACCELERATE_DYNAMO_BACKEND") and model.compile == "auto":
        model = replace(model, compile=True)
    if _setting("ACCELERATE_USE_FSDP"):
        require(parallel.sharding != "ddp", "The accelerate config asks for FSDP and the recipe for ddp; drop one.")
        strategy = _setting("FSDP_SHARDING_STRATEGY") + _setting("FSDP_RESHARD_AFTER_FORWARD")
        partial = any(word in strategy for word in ("hybrid", "no_shard"))
        require(not partial, "The accelerate config asks for hybrid or no sharding; FSDP here shards over all ranks.")
        parallel = replace(parallel, sharding="fsdp")
        if _setting("FSDP_ACTIVATION_CHECKPOINTING") and model.activation_checkpointing == "auto":
            model = replace(model, activation_checkpointing=True)
        # With this set, transformers leaves the weights of every rank but the first empty.
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    return replace(recipe, model=model, parallel=parallel)


def use_all_cores() -> None:
    """For one process on a CPU. Unless it is told otherwise, `accelerate launch` gives one thread, as for a GPU."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "ACCELERATE_DYNAMO_BACKEND" not in os.environ:
        return
    with suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        command = " ".join(launcher.cmdline()).replace("-", "_")
        asked = "OMP_NUM_THREADS" in launcher.environ() or "num_cpu_threads" in command
        if "launch" in command and not asked:
            allowed = len(launcher.cpu_affinity()) if hasattr(launcher, "cpu_affinity") else math.inf
            torch.set_num_threads(int(min(psutil.cpu_count(logical=False) or 1, allowed)))


def without_plugins() -> AbstractContextManager[None]:
    """Hides from an `Accelerator` what `as_launched` has moved into the recipe, which the engine carries out."""
    return patch_environment(
        accelerate_use_fsdp="false", accelerate_mixed_precision="no", accelerate_dynamo_backend="no"
    )
