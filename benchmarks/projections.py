"""What the memory plan would choose for one long sample on H100s, and what the ranks would exchange.

Each shape is measured in the dry run, on one card with room for all of it. The ranks are arithmetic on that.
"""

import dry_run  # isort: split

import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from dry_cases import Case
from fake_gpu.cards import CARDS

from trainer import Trainer
from trainer.engine.memory import GIB, Load
from trainer.parallel import place
from trainer.parallel.exchange import team_size

HALF = torch.bfloat16
SHAPE = "llama-8b"
TOKENS = {8: (2**17, 2**20), 64: (2**20, 2**22)}  # in the sample, for each number of GPUs that share it


def project(trainer: Trainer, devices: int, tokens: int) -> list[str]:
    model = trainer.model
    config = model.config
    own = tokens // devices
    query_bytes = config.num_attention_heads * config.head_dim * HALF.itemsize
    key_bytes = 2 * config.num_key_value_heads * config.head_dim * HALF.itemsize
    members = team_size(devices, config.num_key_value_heads)
    teams = devices // members
    sizes = replace(
        trainer.engine.planner.sizes,
        limit=CARDS["H100"].gib * GIB,
        resident=place.resident_bytes(model, place.storage(model, HALF, split_master=True), HALF, 32, devices),
        gathered=teams * key_bytes if teams > 1 else 0,
    )
    plan = replace(trainer.engine.planner, sizes=sizes, loads=[Load(own, own)], most=own, least=own).fastest()

    passes = 2 * sizes.layers + plan.recomputed
    traded = passes * (2 * query_bytes + key_bytes) * (1 - 1 / members)
    gathered = (passes + sizes.layers) * key_bytes * (teams - 1)
    weights = model.num_parameters() * (2 + 2 + 4) * (1 - 1 / devices)  # gathered twice in bf16, reduced in fp32
    amounts = (plan.host_bytes(sizes), own * (traded + gathered), weights)
    return [str(devices), f"{tokens:,}", plan.describe(sizes), *(f"{amount / GIB:,.0f}" for amount in amounts)]


def main() -> None:
    dry_run.DEVICE.card = replace(CARDS["H100"], gib=1024)
    with dry_run.DEVICE, tempfile.TemporaryDirectory() as folder:
        trainer = dry_run.build(Case(SHAPE, "H100", samples=1), Path(folder))
    print("| GPUs | tokens | plan | host GiB | attention, GiB sent | FSDP, GiB sent |\n" + "|---" * 6 + "|")
    for devices, lengths in TOKENS.items():
        for tokens in lengths:
            print(f"| {' | '.join(project(trainer, devices, tokens))} |")


if __name__ == "__main__":
    main()
