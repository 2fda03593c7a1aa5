"""Decides how a built model runs: its dtypes, sharding, kernels, collator and memory plan."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch
from transformers import PreTrainedModel

from trainer.batch import Sample
from trainer.console import say
from trainer.data.batching.collate import Collator
from trainer.data.batching.plan import KEYS_PER_TOKEN
from trainer.data.pictures.processor import Processor
from trainer.engine import capture, measure
from trainer.engine.engine import Engine
from trainer.engine.graph_setup import GraphBuilder
from trainer.engine.layout import Layout, within_findings
from trainer.engine.memory import Load, Sizes
from trainer.engine.objective import Objective
from trainer.engine.passes import Passes
from trainer.engine.planner import TIME_TOLERANCE, Planner, too_large
from trainer.model import last_layer, linear_kernels
from trainer.model.embedding import add_rows_in_place
from trainer.model.experts.install import group_experts
from trainer.model.fused_lora import fuse_adapters
from trainer.model.heads import Head
from trainer.model.load import compute_dtype
from trainer.model.network import Network, layers
from trainer.model.patches import Patches
from trainer.optim.adamw import temporary_bytes
from trainer.parallel import place
from trainer.parallel.gradients import Gradients
from trainer.parallel.mesh import Mesh
from trainer.recipe import Recipe

ENOUGH_TOKENS = {"cuda": 32768, "cpu": 2048}  # past these, larger micro-batches are hardly faster
ENOUGH_SCORED_TOKENS = {"cuda": 32768, "cpu": 4096}  # without activations to keep, they cost little memory
COPY_SHARE = 0.6  # of a device's memory; a model that needs more for weights and optimizer is sharded
SAMPLED_STEPS = 32  # the plan is made for the first steps, up to either bound
SAMPLED_SAMPLES = 2048
GRAPH_SAMPLE_FACTOR = 4  # graph sizes are fitted to this many times more steps
STATES_AT_WORK = 32  # a layer's temporaries for a token, in hidden states
WORTH_TRIMMING = 0.015  # of the layers' time; below it, compiling the last layer apart costs more
AFTER_ATTENTION = 0.75  # of a layer's products


@dataclass(frozen=True)
class Placed:
    """A model on its devices, with its bytes on each."""

    network: Network
    limit: float
    resident: float
    grids: dict[torch.Tensor, torch.dtype]  # of the fp32 parameters that hold rounded weights


def place_model(
    model: PreTrainedModel, head: Head, recipe: Recipe, mesh: Mesh, own_optimizer: bool, processor: Processor | None
) -> Placed:
    """`processor` is given if the model is to see pictures."""
    settings = recipe.model
    bits = recipe.optim.bits
    dtype = compute_dtype(settings.precision, mesh.device)
    limit = min(mesh.all_gather(measure.device_bytes(mesh.device, settings.memory_limit_gib)))
    split_master = not own_optimizer and bits == 32 and not settings.lora
    storage = place.storage(model, dtype, split_master, sees=bool(processor))
    grids = storage.fp32_grids(model)
    resident = place.resident_bytes(model, storage, dtype, bits, 1)
    wants_shards = {"fsdp": True, "ddp": False, "auto": resident > COPY_SHARE * limit}[recipe.parallel.sharding]
    if wants_shards and mesh.size > 1 and not recipe.unshardable:
        storage = place.storage(model, dtype, split_master, sees=bool(processor), sharded=True)
        grids = storage.fp32_grids(model)
        resident = place.resident_bytes(model, storage, dtype, bits, mesh.size)
        place.shard(model, mesh, storage, dtype)
    elif resident < limit:
        place.replicate(model, mesh, storage)
        place.broadcast(model, mesh)
    else:
        raise too_large(resident, limit, mesh.size)
    network = Network.plain(model, head, dtype, settings.balance_loss, processor)
    model.train()
    return Placed(network, limit, resident, {model.get_parameter(name): grid for name, grid in grids.items()})


def build_engine(
    placed: Placed,
    objective: Objective,
    optimizer: torch.optim.Optimizer | None,
    recipe: Recipe,
    mesh: Mesh,
    longest: int,
    steps: Iterable[Sequence[Sample]],
    pad_token: int,
    step_count: int = 1,
    on_policy: bool = False,
) -> Engine:
    """`longest` is the most tokens in a sample. Without an optimizer, it is planned for scoring alone.

    `steps` are the samples of the run's `step_count` steps or, if it is `on_policy`, upper bounds on their lengths.
    """
    patches = Patches()
    try:
        group_experts(placed.network, patches)
        if mesh.device.type == "cpu":  # for hooks that call the model
            placed.network.recurrence.use_reference_functions(patches)
        if mesh.device.type == "cpu" and placed.network.dtype == torch.float32:
            linear_kernels.tune_cpu(placed.network.model, patches)
            add_rows_in_place(placed.network.model, patches)
        passes = Passes.probed(placed.network, mesh, longest)
        network = passes.network
        if passes.findings.obstacle:
            say(f"Training on the plain path, one sample a row, because {passes.findings.obstacle}.")
        collator = Collator(
            mode=recipe.batch.mode,
            max_length=max(recipe.batch.max_length or 0, longest),
            pad_token_id=pad_token,
            pad_to_multiple_of=recipe.batch.pad_to_multiple_of,
            share_prefixes=recipe.batch.share_prefixes,
            shift=network.head.predicts_next,
            target_extras=objective.sample_extras,
        )
        collator = within_findings(collator, passes.findings)
        sampled_count = min(SAMPLED_STEPS, math.ceil(SAMPLED_SAMPLES / recipe.batch.samples_per_step))
        cuda_graphs = recipe.model.cuda_graphs if optimizer and _can_replay_graphs(network) else False
        sampled = list(islice(steps, sampled_count * (GRAPH_SAMPLE_FACTOR if cuda_graphs else 1)))
        loads = [measure.load(samples, collator, mesh, objective.group_size) for samples in sampled[:sampled_count]]

        resident = placed.resident + _speed_up_products(network, recipe.model.precision, patches)
        updating = temporary_bytes(optimizer, placed.grids) if optimizer else 0
        sizes = measure.sizes(passes.findings, mesh, placed.limit, resident, updating, longest)
        if optimizer is None:  # one layer is at work, and none keeps anything
            sizes = replace(sizes, layers=1, layer=STATES_AT_WORK * sizes.state)
        if objective.annotator:
            sizes = objective.annotator.planned(sizes)
        trimmed = _gains_by_trimming(network, loads) and last_layer.trim(network, patches)
        row = collator.row_length(longest) * objective.group_size
        enough = (ENOUGH_TOKENS if optimizer else ENOUGH_SCORED_TOKENS)[mesh.device.type]
        planner = _planner(network, mesh, recipe, sizes, loads, row, enough, step_count)
        planner = replace(planner, cuda_graphs=cuda_graphs, time_tolerance=TIME_TOLERANCE[mesh.device.type])
        plan = planner.fastest()
        if plan is None:
            raise planner.no_fit(mesh.size, mesh.sequence, network.sharded)
    except BaseException:
        patches.undo()
        raise
    say(f"Plan: {_describe(network, mesh)}, {plan.describe(sizes)}.")
    groups = optimizer.param_groups if optimizer else []
    others = (parameter for group in groups for parameter in group["params"])
    gradients = Gradients(network.model, mesh, others)
    layout = Layout(passes, collator, objective.group_size, trimmed)
    graph_builder = GraphBuilder(layout, gradients, sampled, on_policy)
    return Engine(layout, objective, gradients, planner, plan, patches, graph_builder, recipe.model)


def _can_replay_graphs(network: Network) -> bool:
    """FSDP moves the weights between passes, and a balance loss reads more than the last hidden states."""
    return capture.supports_graphs(network.device) and network.packed and not (network.sharded or network.balance)


def _speed_up_products(network: Network, precision: str, patches: Patches) -> int:
    """Returns the bytes that this adds."""
    fuse_adapters(network, patches)
    if precision == "fp8":
        return linear_kernels.use_fp8(network.model, patches)
    return 0


def _gains_by_trimming(network: Network, loads: list[Load]) -> bool:
    unread = 1 - sum(load.targets for load in loads) / sum(load.tokens for load in loads)
    return unread * AFTER_ATTENTION / max(len(layers(network.stock)), 1) >= WORTH_TRIMMING


def _planner(
    network: Network,
    mesh: Mesh,
    recipe: Recipe,
    sizes: Sizes,
    loads: list[Load],
    row: int,
    enough: int,
    step_count: int,
) -> Planner:
    """`row` is the most tokens that must run together. Past `enough`, micro-batches grow only for a prefix."""
    least = math.ceil(row / mesh.sequence)
    asked = recipe.batch.tokens_per_device
    if isinstance(asked, int):
        least = most = max(asked, least)
    else:
        # Each micro-batch computes the common prefix again, so a long one is worth larger micro-batches.
        worthwhile = max(enough, *(8 * load.prefix for load in loads))
        # Ranks get whole samples, so one may have a sample more than its share.
        uneven = mesh.data_size > 1
        wholes = (max(load.tokens + (load.sample if uneven else 0), load.keys / KEYS_PER_TOKEN) for load in loads)
        most = math.ceil(min(worthwhile, max(wholes)))
    pace = measure.pace(network, min(mesh.all_gather(measure.device_flops(mesh.device, network.dtype))), step_count)
    return Planner(sizes, pace, loads, most, least, recipe.model.activation_checkpointing, network.chunked)


def _describe(network: Network, mesh: Mesh) -> str:
    text = f"{mesh.device.type} in {str(network.dtype).removeprefix('torch.')}"
    if mesh.size > 1:
        text += f" on {mesh.size} ranks ({'FSDP' if network.sharded else 'replicated'}, sequence {mesh.sequence})"
    return text
