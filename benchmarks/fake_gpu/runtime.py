"""Answers for `torch.cuda` and the attention kernels' predicates, as a card would."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import transformers
from torch import Tensor, nn

from fake_gpu.allocators import Pool
from fake_gpu.cards import Card
from fake_gpu.device import CUDA, Device

GIB = 2**30
HALF = (torch.float16, torch.bfloat16)
host_attention = torch.nn.functional.scaled_dot_product_attention


class Stream:
    """Also an event. Work has one order here."""

    cuda_stream = 0

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def _nothing(self, *_: object) -> "Stream":
        return self

    wait_stream = wait_event = record_event = record = wait = synchronize = _nothing


def install(device: Device) -> None:
    """Call this before importing the trainer. `device.card` may change afterwards."""
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then copies to the device where the mode can see it
    torch.autograd.set_multithreading_enabled(False)
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.Tensor.tolist = lambda tensor: torch._C.TensorBase.tolist(tensor.cpu())
    torch._subclasses.FakeTensor.tolist = torch.Tensor.tolist
    torch._subclasses.FakeTensor.data_ptr = lambda tensor: tensor.untyped_storage()._cdata
    torch._C._cuda_getCurrentRawStream = lambda _: 0
    torch._subclasses.FakeTensorMode.avoid_device_init = True
    torch._subclasses.fake_tensor.init_gpu_context = lambda _: None
    nn.Module.to = _moved
    _follow_into_threads(device)
    _answer_for_cuda(device)
    _answer_for_graphs(device)
    _answer_for_attention(device)

    # A parameter's data cannot become a fake tensor later, so models start on the device.
    load = transformers.PreTrainedModel.from_pretrained.__func__

    def load_onto_device(kind, *arguments, **options):
        loaded = load(kind, *arguments, **options)
        _moved(loaded[0] if isinstance(loaded, tuple) else loaded, CUDA)
        return loaded

    transformers.PreTrainedModel.from_pretrained = classmethod(load_onto_device)


def _follow_into_threads(device: Device) -> None:
    """A dispatch mode holds in one thread, and checkpoints are written in another."""
    run = threading.Thread.run

    def run_on_device(thread: threading.Thread) -> None:
        torch._C._push_on_torch_dispatch_stack(device)
        try:
            run(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread.run = run_on_device


def _moved(model: nn.Module, *where: object, **options: object) -> nn.Module:
    """`Module.to`, with new parameters: the real one keeps each parameter's class."""
    moved: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, old in table.items():
                if old is not None and old not in moved:
                    with torch.no_grad():
                        new = old.to(*where, **options)
                    renewed = isinstance(old, nn.Parameter) and new is not old
                    moved[old] = nn.Parameter(new, old.requires_grad) if renewed else new
                table[name] = moved.get(old)
    return model


def quantize(model: transformers.PreTrainedModel) -> None:
    """Puts 4-bit layers on the device in place of the linear ones. No fake tensor can be a `Params4bit`."""
    import bitsandbytes

    for parent in list(model.base_model.modules()):
        for name, linear in parent.named_children():
            if type(linear) is nn.Linear:
                packed, state = bitsandbytes.functional.quantize_4bit(linear.weight.detach().to(CUDA), quant_type="nf4")
                with torch.device("meta"):
                    layer = bitsandbytes.nn.Linear4bit(linear.in_features, linear.out_features, False, model.dtype)
                settings = vars(layer.weight) | {"quant_state": state, "bnb_quantized": True, "module": None}
                layer.weight = nn.Parameter(packed, requires_grad=False)
                vars(layer.weight).update(settings)
                layer.bias = linear.bias
                setattr(parent, name, layer)
    model.is_loaded_in_4bit = True


def properties(card: Card) -> SimpleNamespace:
    return SimpleNamespace(
        name=card.name,
        gcnArchName=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=int(card.gib * GIB),
        multi_processor_count=card.processors,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        memory_bus_width=5120,
        memory_clock_rate=2_600_000,
        L2_cache_size=40 * 2**20,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=101376,
        shared_memory_per_multiprocessor=102400,
    )


def _answer_for_cuda(device: Device) -> None:
    def nothing(*_: object, **__: object) -> None:
        pass

    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda *_, **__: device.card.name,
        "get_device_capability": lambda *_, **__: device.card.capability,
        "get_device_properties": lambda *_, **__: properties(device.card),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or device.card.capability >= (8, 0),
        "mem_get_info": lambda *_: (device.card.gib * GIB - device.used, device.card.gib * GIB),
        "memory_reserved": lambda *_: device.used,
        "memory_allocated": lambda *_: device.used,
        "max_memory_allocated": lambda *_: device.counts.peak,
        "synchronize": lambda *_: device.sync(),
        "get_rng_state": lambda *_: torch.tensor([device.draws]),
        "is_current_stream_capturing": lambda: device.capturing is not None,
        "current_stream": Stream,
        "stream": lambda _: nullcontext(),
        "_exchange_device": lambda _: 0,
        "_maybe_exchange_device": lambda _: 0,
    }
    ignored = (
        "_lazy_init",
        "set_device",
        "set_stream",
        "set_rng_state",
        "manual_seed_all",
        "empty_cache",
        "reset_peak_memory_stats",
        "set_per_process_memory_fraction",
    )
    vars(torch.cuda).update(answers, Stream=Stream, Event=Stream, **dict.fromkeys(ignored, nothing))
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.accelerator.is_available = lambda: False  # or Dynamo would ask it for a stream


def _answer_for_graphs(device: Device) -> None:
    class Graph:
        def capture_begin(self, pool: Pool, **_: object) -> None:
            self.pool = device.capturing = pool

        def capture_end(self) -> None:
            device.capturing = None

        def replay(self) -> None:
            device.launch("graph")

    def new_pool() -> Pool:
        pool = Pool()
        device.pools.add(pool)
        return pool

    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph_pool_handle = new_pool
    torch.cuda.get_sync_debug_mode = lambda: "error" if device.forbids_syncs else "default"
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(device, "forbids_syncs", mode == "error")


def _answer_for_attention(device: Device) -> None:
    """The main rules of torch's sdp_utils.cpp."""

    def flash(problem, debug: bool = False) -> bool:
        q = problem.query
        fits = q.shape[-1] == problem.value.shape[-1] <= 256 and problem.attn_mask is None
        return q.is_cuda and device.card.capability >= (8, 0) and q.dtype in HALF and fits

    def efficient(problem, debug: bool = False) -> bool:
        q = problem.query
        typed = q.dtype != torch.bfloat16 or device.card.capability >= (8, 0)
        return q.is_cuda and typed and q.shape[1] == problem.key.shape[1]

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        if not query.is_cuda:
            return host_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
        q, k, v = (states.to(dtype) for states in (query, key, value))
        if flash(SimpleNamespace(query=q, value=v, attn_mask=attn_mask)):
            return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
        if k.shape[1] != q.shape[1]:
            k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for states in (k, v))
        bias = None if attn_mask is None else _bias(attn_mask, dtype).expand(*q.shape[:3], k.shape[2])
        kernel = torch.ops.aten._scaled_dot_product_efficient_attention
        return kernel(q, k, v, bias, True, dropout_p, is_causal, scale=scale)[0]

    torch.backends.cuda.can_use_flash_attention = flash
    torch.backends.cuda.can_use_efficient_attention = efficient
    torch.backends.cuda.can_use_cudnn_attention = lambda *_: False  # the trainer chooses it by timing
    torch.nn.functional.scaled_dot_product_attention = attention


def _bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.zeros(mask.shape, dtype=dtype, device=CUDA).masked_fill_(~mask, -torch.inf)
