"""Measures the device, the model and the data, for the memory plan."""

import os
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from trainer.batch import IGNORED, Sample
from trainer.data.batching.collate import Collator
from trainer.engine import elementwise
from trainer.engine.memory import GIB, Load, Pace, Sizes
from trainer.host import spare_memory
from trainer.model import probe
from trainer.model.network import Network, layers
from trainer.model.patches import Patches
from trainer.parallel import exchange
from trainer.parallel.mesh import Mesh

# On CUDA a logit exists in half precision and fp32, with its log-softmax and gradients; on CPU, once.
LOGIT_BYTES = {"cuda": 14, "cpu": 5}
PROBE_TOKENS = 24
SCAN_CHUNK = 64
RIDGE = {"cuda": 512, "cpu": 96}
LAUNCH_SECONDS = {"cuda": 5e-3, "cpu": 0.0}  # the host's time for an eager layer, forward and back
PRODUCT_SHARE = 0.6  # of a layer's time; attention and element-wise work take the rest
CPU_FLOPS = 1e11  # assumed and not timed, so that a CPU run's plan, and with it every bit, is the same each time


def device_bytes(device: torch.device, limit_gib: float | None) -> float:
    """What one rank may use. On CUDA a given limit is also enforced."""
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type != "cuda":
        # The C allocator holds on to about a third more than is in use.
        return limit_gib * GIB if limit_gib else 0.6 * psutil.virtual_memory().total / neighbours
    free, total = torch.cuda.mem_get_info(device)
    available = (free + torch.cuda.memory_reserved(device)) / -(-neighbours // torch.cuda.device_count())
    if not limit_gib:
        return available
    torch.cuda.set_per_process_memory_fraction(min(limit_gib * GIB / total, 1.0), device)
    return min(available, limit_gib * GIB)


def device_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The rate of a large matrix product."""
    if device.type != "cuda":
        return CPU_FLOPS
    size = 4096
    repeats = 8
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    durations = []
    for _ in range(repeats):  # the first loads the library, and another process may interrupt any
        torch.cuda.synchronize(device)
        began = time.perf_counter()
        matrix @ matrix
        matrix @ matrix
        torch.cuda.synchronize(device)
        durations.append(time.perf_counter() - began)
    return 4 * size**3 / min(durations)


def pace(network: Network, flops: float, step_count: int) -> Pace:
    blocks = layers(network.stock)
    parameters = list(nn.ModuleList(blocks).parameters())
    count = max(len(blocks), 1)
    weights = active_weights(parameters, network.config) / count
    trained = active_weights((parameter for parameter in parameters if parameter.requires_grad), network.config) / count
    held = sum(map(_elements, parameters)) / count
    layer = max(4 * weights + 2 * trained, 1)  # forward, the input's gradient and, if they train, the weights' own
    head = _head_weight(network)
    passes = 3 if head is not None and head.requires_grad else 2
    return Pace(
        layer=layer / flops / PRODUCT_SHARE,
        recomputation=2 * weights / layer,
        head=2 * passes * network.config.hidden_size * network.head.width(network.config) / flops,
        launches=LAUNCH_SECONDS[network.device.type],
        ridge=RIDGE[network.device.type],
        sparsity=max(held / max(weights, 1), 1),
        step_count=step_count,
    )


def active_weights(parameters: Iterable[nn.Parameter], config: PretrainedConfig) -> float:
    """Those that one token meets. Of a stack of experts, that is only the chosen few."""
    chosen = _chosen_experts(config)
    total = 0.0
    for parameter in parameters:
        shape = _shape(parameter)
        total += shape.numel() * min(chosen / shape[0], 1) if chosen and len(shape) == 3 else shape.numel()
    return total


def load(samples: Sequence[Sample], collator: Collator, mesh: Mesh, group_size: int) -> Load:
    """A step's work on each rank, if they share it evenly."""
    real = sum(map(len, samples))
    shared = sum(collator.shared_tokens(samples)[1])
    tokens = real - shared if collator.packs else collator.count_positions(samples)
    # A group shares its own prefix in any micro-batch.
    groups = samples[::group_size]
    prefix = sum(collator.shared_tokens(groups)[1]) / max(len(groups) - 1, 1)
    return Load(
        tokens=(tokens + (mesh.data_size - 1) * prefix) / mesh.size,
        targets=sum(int((sample.labels != IGNORED).sum()) for sample in samples) / mesh.size,
        keys=real / mesh.size if shared else 0,
        prefix=prefix / mesh.sequence,
        sample=(tokens - prefix) / len(groups) / mesh.sequence,
    )


def sizes(findings: probe.Findings, mesh: Mesh, limit: float, resident: float, optimizer: float, longest: int) -> Sizes:
    """Runs two short samples; the difference between them leaves out what does not grow with the tokens."""
    network = findings.network
    config = network.config
    blocks = layers(network.stock)
    count = max(len(blocks), 1)
    # Scans work in whole chunks, so fewer tokens would hide what each one costs.
    tokens = getattr(config, "chunk_size", SCAN_CHUNK) if findings.recurrent_calls else PROBE_TOKENS
    short = _kept(network, blocks, tokens)
    long = _kept(network, blocks, 2 * tokens)
    layer = (long.in_body - short.in_body) / tokens / count
    mlp = (long.in_mlps - short.in_mlps) / tokens / count
    remade = (long.elementwise - short.elementwise) / tokens / count
    kept_by_head = (long.in_head - short.in_head) / tokens  # such as capped logits
    if not network.packed and network.stock_attention == "eager":  # it keeps every score
        layer += getattr(config, "num_attention_heads", 0) * longest * 4
    elif not network.packed:  # padding needs a mask, and with a mask the keys are repeated for each query head
        layer += (longest + 2 * config.hidden_size) * network.dtype.itemsize

    in_layers = list(nn.ModuleList(blocks).parameters())
    embedding = network.stock.get_input_embeddings().weight
    head = _head_weight(network)
    key_bytes = max((call.key_bytes for call in findings.calls), default=0)
    groups = max((call.heads // call.key_heads for call in findings.calls), default=1)
    flash = findings.fused and all(choice.kernel == "flash" for choice in network.attention_choices)
    width = network.head.width(config)
    teams = mesh.sequence // exchange.team_size(mesh.sequence, findings.key_heads)
    return Sizes(
        limit=limit,
        host=min(mesh.all_gather(spare_memory() / 2)) if network.device.type == "cuda" else 0,
        resident=resident + _bytes_beside_parameters(network.model),
        update=max(optimizer, embedding.nbytes if embedding.requires_grad else 0),
        layers=len(blocks),
        layer=layer,
        casts=sum(_cast_bytes(network, parameter) for parameter in in_layers) / count,
        matrix=max((_temporary_bytes(network, parameter) for parameter in in_layers), default=0),
        mlp=0 if network.routes or not network.packed else mlp,  # a router's logits are collected call by call
        elementwise=remade if network.device.type == "cpu" else 0,  # a GPU would wait for the added launches
        state=config.hidden_size * embedding.element_size(),
        logits=width * LOGIT_BYTES[network.device.type if network.chunked else "cuda"] + kept_by_head,
        bare_logits=2 * width * network.dtype.itemsize if network.device.type == "cuda" else width * LOGIT_BYTES["cpu"],
        experts=_chosen_experts(config),
        head_cast=0 if head is None else _cast_bytes(network, head),
        head=0 if head is None else _temporary_bytes(network, head),
        # The keys and their gradient. Flash first takes that for each query head; other kernels repeat the keys too.
        key=key_bytes * (2 + (groups if flash else 2 * groups) if groups > 1 else 2),
        mixer_outputs=sum(call.output_bytes for call in (*findings.calls, *findings.recurrent_calls)) / count,
        gathered=teams * key_bytes if teams > 1 else 0,
    )


def _chosen_experts(config: PretrainedConfig) -> int:
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0


def _head_weight(network: Network) -> nn.Parameter | None:
    return getattr(network.stock.get_output_embeddings(), "weight", None)


def _shape(parameter: nn.Parameter) -> torch.Size:
    """A 4-bit matrix is held as a column of bytes."""
    state = getattr(parameter, "quant_state", None)
    return parameter.shape if state is None else state.shape


def _elements(parameter: nn.Parameter) -> int:
    return _shape(parameter).numel()


def _bytes_beside_parameters(model: nn.Module) -> int:
    """Buffers, and the scales of 4-bit matrices."""
    states = (getattr(parameter, "quant_state", None) for parameter in model.parameters())
    scales = (state.absmax for state in states if state is not None)
    return sum(tensor.nbytes for tensor in (*model.buffers(), *scales))


def _cast_bytes(network: Network, parameter: nn.Parameter) -> int:
    cast = parameter.dtype == torch.float32 != network.dtype and not network.sharded
    return parameter.numel() * network.dtype.itemsize if cast else 0


def _temporary_bytes(network: Network, parameter: nn.Parameter) -> int:
    """While a matrix is at work in the backward pass."""
    if not parameter.is_floating_point():
        return _elements(parameter) * network.dtype.itemsize
    if not parameter.requires_grad:
        return 0
    # Its gradient exists apart before it is added; under autocast, in both precisions.
    return parameter.nbytes + _cast_bytes(network, parameter)


class _Kept(NamedTuple):
    in_body: int
    in_mlps: int
    in_head: int
    elementwise: int  # of those in the body


def _kept(network: Network, blocks: list[nn.Module], tokens: int) -> _Kept:
    """The bytes that a forward pass keeps for the backward pass."""
    storages: dict[int, torch.UntypedStorage] = {}
    sizes: list[int] = []
    entering: list[int] = []
    leaving: list[int] = []
    needed: set[int] = set()  # even by a lean plan

    def keep(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in storages:
            storages[id(storage)] = storage
            sizes.append(storage.nbytes())
        if elementwise.producer(tensor) is None:
            needed.add(id(storage))

    batch = probe.collated(network, probe.samples(network, [tokens], 0)).to(network.device)

    def forward() -> int:
        states = network.hidden(batch).states
        in_body = sum(sizes)
        network.logits(states.detach().requires_grad_())
        return in_body

    with Patches() as hooks, torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        for block in blocks:
            if isinstance(mlp := getattr(block, "mlp", None), nn.Module):
                hooks.hook(mlp.register_forward_pre_hook(lambda *_: entering.append(sum(sizes))))
                hooks.hook(mlp.register_forward_hook(lambda *_: leaving.append(sum(sizes))))
        in_body = network.whole(forward)
    with torch.no_grad():
        network.whole(lambda: None)  # FSDP awaits a backward pass; this lets it shard the weights again
    return _Kept(
        in_body=in_body,
        in_mlps=sum(leaving) - sum(entering),
        in_head=sum(sizes) - in_body,
        elementwise=sum(storage.nbytes() for key, storage in storages.items() if key not in needed),
    )
