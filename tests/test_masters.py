"""Half-precision training computes with the weights that an export writes, and keeps exact masters beside them."""

import copy
import importlib.util
import os
import subprocess
import sys
from dataclasses import replace

import exact
import peft
import pytest
import tiny
import torch
from exact import build, records
from ranks import on_ranks
from torch.distributed.tensor import DTensor
from torch.profiler import profile

from trainer import OptimConfig, Trainer
from trainer.checkpoint.format import newest_whole
from trainer.optim import kernels, plain
from trainer.optim.adamw import SplitAdamW, default_optimizer, temporary_bytes
from trainer.optim.masters import Split
from trainer.parallel import place
from trainer.parallel.gradients import local
from trainer.rounding import rounded

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.mark.parametrize(("grid", "smallest"), [(BF16, -44), (FP16, -6)])
def test_a_split_master_is_exact(grid, smallest):
    count = 300_000
    signs = torch.randint(2, (count,), generator=torch.manual_seed(0)) * 2 - 1
    master = signs * torch.logspace(smallest, 4, count)
    split = replace(Split.of(torch.zeros(count), grid), start=77)
    split.assign(master)
    assert torch.equal(split.weight, rounded(master, grid, 77).float())
    assert torch.equal(split.master(), master)
    split.weight.zero_()  # as pruning would
    assert split.master().isfinite().all()


def test_split_adamw_is_fp32_adamw():
    torch.manual_seed(0)
    shapes = {(8, 8): BF16, (700, 400): BF16, (0, 3): BF16, (5,): BF16, (3, 3): torch.float32}
    halves = [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape, dtype in shapes.items()]
    fulls = [torch.nn.Parameter(half.detach().float().clone()) for half in halves]
    ours = SplitAdamW([{"params": halves, "weight_decay": 0.1}], 1e-4, (0.9, 0.999))
    theirs = torch.optim.AdamW(fulls, 1e-4, weight_decay=0.1, foreach=False)
    ours.grad_scale = torch.tensor(4.0)
    for step in range(12):
        skipped = step in (0, 5, 6)
        ours.found_inf = torch.tensor(float(skipped))
        for half, full in zip(halves, fulls, strict=True):
            half.grad = torch.full_like(half, torch.nan) if skipped else torch.randn_like(half)
            full.grad = half.grad.float() / 4
        ours.step()
        if not skipped:
            theirs.step()
    for half, full in zip(halves, fulls, strict=True):
        master = ours.splits[half].master().view_as(half) if half in ours.splits else half
        torch.testing.assert_close(master, full, atol=2e-6, rtol=0)
        torch.testing.assert_close(ours.state[half], theirs.state[full])
        assert torch.equal(half, rounded(master, half.dtype))


def test_the_planned_temporaries_are_true():
    weight = torch.nn.Parameter(torch.zeros(1000, 1000, dtype=BF16))
    weight.grad = torch.ones_like(weight)
    optimizer = SplitAdamW([{"params": [weight]}], 1e-3, (0.9, 0.99))
    optimizer.step()
    on_fp16 = [Split.of(weight.float(), FP16)]
    with profile(profile_memory=True) as profiler:
        optimizer.step()
        plain.unround(on_fp16)
        plain.reround(on_fp16)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    assert 0.8 * temporary_bytes(optimizer) < peak <= temporary_bytes(optimizer)


class Own(Trainer):
    def build_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), self.recipe.optim.lr, weight_decay=0)


SLOW = {"optim__lr": 2e-6, "optim__schedule": "constant", "optim__warmup": 0, "train__max_steps": 6}
PATHS = {
    "default": (Trainer, BF16, {"model__precision": "bf16"}),
    "own optimizer": (Own, BF16, {"model__precision": "bf16"}),
    "fp16 on bf16 weights": (Trainer, BF16, {"model__precision": "fp16"}),
    "fp16": (Trainer, FP16, {"model__precision": "fp16"}),
    "8-bit": (Trainer, BF16, {"model__precision": "bf16", "optim__bits": 8}),
}


def weights_of(model):
    named = ((name, weight.detach()) for name, weight in model.named_parameters())
    return {name: (w.full_tensor() if isinstance(w, DTensor) else w).float().clone() for name, w in named}


def check_path(folder, path, upcast=False, **layout):
    kind, grid, settings = PATHS[path]
    folder.mkdir(exist_ok=True)
    model, data = build(hidden_size=64, intermediate_size=129).to(grid), records([20])
    if upcast:
        model.float()
    trainer = kind(exact.recipe(folder, data, **SLOW, **settings, **layout), copy.deepcopy(model), tiny.tokenizer())
    seen = []
    trainer.on_step_end = lambda _: seen.append(weights_of(trainer.model))
    trainer.train()
    checkpoint = newest_whole(folder / "run" / "checkpoints")
    for name, weight in seen[-1].items():
        assert torch.equal(weight, rounded(checkpoint.tensor(f"weights/{name}"), grid).float()), name

    # The rounded weights have gone as far downhill as plain fp32 training takes them. Nearest ones would hardly move.
    start = weights_of(model)
    optimizer = torch.optim.AdamW(model.float().parameters(), 2e-6, weight_decay=0)
    for _ in range(6):
        optimizer.zero_grad()
        exact.losses(model, data[0]).mean().backward()
        optimizer.step()
    wanted = torch.cat([(weight - start[name]).flatten() for name, weight in weights_of(model).items()])
    moved = torch.cat([(weight - start[name]).flatten() for name, weight in seen[-1].items()])
    assert (moved @ wanted / (wanted @ wanted)).item() == pytest.approx(1, abs=0.1)
    return trainer


@pytest.mark.parametrize("path", PATHS)
def test_small_updates_reach_the_model(tmp_path, path):
    if path == "8-bit":
        pytest.importorskip("bitsandbytes")
    check_path(tmp_path, path)


def test_so_they_do_in_a_model_that_was_loaded_in_fp32(tmp_path):
    check_path(tmp_path, "default", upcast=True)


def sharded_paths(folder):
    for path in ("default", "own optimizer", "fp16"):
        trainer = check_path(folder / path, path, parallel__sharding="fsdp")
        assert isinstance(next(trainer.model.parameters()), DTensor)


def test_so_they_do_under_fsdp(tmp_path):
    on_ranks(2, sharded_paths, tmp_path)


@pytest.mark.parametrize("path", ["default", "own optimizer", "fp16"])
def test_the_planned_resident_bytes_are_true(tmp_path, path):
    kind, grid, settings = PATHS[path]
    model = build().to(grid)
    trainer = exact.ready(tmp_path, model, records(), kind, **settings)
    trainer.train_step()
    held = [split.remainder for split in trainer.update.splits.values()]
    for weight in trainer.model.parameters():
        held += [weight, weight.grad, *(value for value in trainer.optimizer.state[weight].values() if value.ndim)]
    storage = place.storage(model, grid, split_master=kind is Trainer)
    assert place.resident_bytes(model, storage, grid, 32, 1) == sum(local(tensor).nbytes for tensor in held)


def test_fp32_weights_and_adapters_are_not_rounded(tmp_path):
    for model in (build(), peft.get_peft_model(build().bfloat16(), peft.LoraConfig())):
        assert not exact.ready(tmp_path, model, records(), model__precision="bf16").update.splits


def test_a_failing_kernel_steps_back_with_one_line(monkeypatch, capsys):
    def no_compiler(_):
        raise OSError("no C compiler\nand more")

    monkeypatch.setattr(kernels, "import_module", no_compiler)
    assert kernels.kernels_for.__wrapped__(torch.device("cuda", 0)) is plain
    (line,) = capsys.readouterr().err.splitlines()
    assert "failed" in line and "no C compiler" in line


needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
INTERPRETED = """
import torch
from dataclasses import replace
from trainer.optim import fused, kernels
cpu = torch.device("cpu")
print(kernels.fused_problem(cpu))
right = fused.adamw
for fault in ({"weight_decay": 0.0}, {"found_inf": torch.zeros(())}, {"grad_scale": torch.ones(())}):
    fused.adamw = lambda splits, slots, settings: right(splits, slots, replace(settings, **fault))
    print(kernels.fused_problem(cpu))
fused.reround = lambda splits: splits[0].weight.copy_(splits[0].weight.bfloat16())
print(kernels.fused_problem(cpu))
"""


@needs_triton
def test_the_kernels_pass_their_check_and_planted_faults_do_not():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", INTERPRETED], env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["None", *["gave wrong weights"] * 3, "rounded wrongly"], done.stderr


@needs_triton
@pytest.mark.parametrize("capability", [75, 90])
def test_the_kernels_compile_for_a_gpu(capability, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    from trainer.optim import fused

    compiled = []

    def compile_only(kernel, split, *arguments):
        types = map(mangle_type, (len(split.weight), split.start, split.remainder, *arguments))
        source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)))
        compiled.append(triton.compile(source, target=GPUTarget("cuda", capability, 32)))

    monkeypatch.setattr(fused, "_launch", compile_only)
    kernels._after_steps(fused, 64, torch.device("cpu"))
    fused.unround([Split.of(torch.zeros(64), BF16)])
    fused.reround([Split.of(torch.zeros(64), BF16)])
    assert len({kernel.name for kernel in compiled if kernel.asm["cubin"]}) == 3


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_kernels_pass_their_check_on_a_gpu():
    assert kernels.fused_problem(torch.device("cuda", 0)) is None


def test_a_parameter_with_a_unit_takes_the_steps_of_its_quotient():
    config = OptimConfig(lr=1e-2, betas=(0.9, 0.99), weight_decay=0.5)
    quotient = torch.nn.Linear(3, 1, bias=False)
    scaled = copy.deepcopy(quotient)
    scaled.weight.data *= 1e6
    for model, unit in ((quotient, 1), (scaled, 1e6)):
        optimizer = default_optimizer(model, config, {"weight": unit})
        for _ in range(3):
            optimizer.zero_grad()
            (1e-3 * (model(torch.ones(3)) / unit - 1).square()).backward()
            optimizer.step()
    torch.testing.assert_close(scaled.weight / 1e6, quotient.weight)
