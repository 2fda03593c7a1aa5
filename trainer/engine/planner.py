"""Chooses the memory plan: the fastest that fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from trainer.data.batching.plan import KEYS_PER_TOKEN
from trainer.engine.memory import GIB, Load, Pace, Plan, Sizes
from trainer.errors import UserError

TIME_TOLERANCE = {"cuda": 1.02, "cpu": 1.0}
SMALLEST_CHUNK = 64
THRIFT = "less to train and hold (model.lora, model.quantize, optim.bits 8)"


@dataclass(frozen=True)
class Planner:
    """
    Attributes:
        loads: Of some of the run's steps.
        most: Tokens in a micro-batch, past which more are no faster.
        least: One device's share of the longest row.
        recompute: `model.activation_checkpointing`.
        chunked: Whether the head can run on some targets at a time.
        cuda_graphs: `model.cuda_graphs`, or False where the model cannot replay any.
        time_tolerance: Of the plans whose time is within this factor of the fastest, the smallest is chosen.
    """

    sizes: Sizes
    pace: Pace
    loads: list[Load]
    most: int
    least: int
    recompute: bool | str = "auto"
    chunked: bool = True
    cuda_graphs: bool | str = False
    time_tolerance: float = TIME_TOLERANCE["cuda"]

    def fastest(self, below: float = math.inf) -> Plan | None:
        """Of those that fit, and take under `below` bytes."""
        timed = {}
        for tokens in self._token_counts():
            for chunk in self._chunks(tokens):
                for plans in (self._thriftier(tokens, chunk), self._list_graphed_plans(tokens, chunk)):
                    fitting = (plan for plan in plans if plan.fits(self.sizes) and plan.bytes(self.sizes) < below)
                    if plan := next(fitting, None):
                        timed[plan] = plan.seconds(self.sizes, self.pace, self.loads)
        if not timed:
            return None
        if self.cuda_graphs is True:
            timed = {plan: seconds for plan, seconds in timed.items() if plan.graphed} or timed
        enough = self.time_tolerance * min(timed.values())
        return min((plan for plan in timed if timed[plan] <= enough), key=lambda plan: plan.bytes(self.sizes))

    def after_running_out(self, plan: Plan) -> Plan | None:
        """The next to try when a plan proves too large."""
        if plan.graphed:
            return replace(plan, graphed=False)
        used = plan.bytes(self.sizes) - self.sizes.resident
        thriftiest = self.thriftiest()
        last_resort = thriftiest if plan != thriftiest else None
        return replace(self, cuda_graphs=False).fastest(below=self.sizes.resident + 0.8 * used) or last_resort

    def thriftiest(self) -> Plan:
        plans = self._thriftier(self.least, self._chunks(self.least)[0])
        return [plan for plan in plans if plan.host_bytes(self.sizes) <= self.sizes.host][-1]

    @cached_property
    def _most_keys(self) -> float:
        return max(load.keys for load in self.loads)

    def _token_counts(self) -> Iterator[int]:
        tokens = self.most
        while tokens > self.least:
            yield tokens
            tokens = tokens * 19 // 20
        yield self.least

    def _chunks(self, tokens: int) -> list[int]:
        """From small to large. Each divides a micro-batch's targets evenly."""
        if not self.chunked:
            return [tokens]
        targets = min(tokens, max(load.targets / load.micro_batches(min(tokens, self.most)) for load in self.loads))
        chunks = [max(math.ceil(targets), SMALLEST_CHUNK)]
        count = 1
        while chunks[0] > SMALLEST_CHUNK:
            count = math.ceil(1.2 * count)
            chunks.insert(0, max(math.ceil(targets / count), SMALLEST_CHUNK))
        return chunks

    def _build_plan(self, tokens: int, chunk: int) -> Plan:
        keys = min(self._most_keys, KEYS_PER_TOKEN * tokens)
        return Plan(tokens, chunk=chunk, keys=keys, fill=self.most if self.most < tokens else 0)

    def _list_graphed_plans(self, tokens: int, chunk: int) -> Iterator[Plan]:
        if self.cuda_graphs and self.recompute is not True:
            yield replace(self._build_plan(tokens, chunk), graphed=True)

    def _thriftier(self, tokens: int, chunk: int) -> Iterator[Plan]:
        """Each plan for these sizes is slower and smaller than the one before."""
        plan = self._build_plan(tokens, chunk)
        if self.sizes.elementwise:
            if self.recompute is not True:
                if plan.keys:
                    yield replace(plan, keeps_keys=True)
                yield plan
            plan = replace(plan, lean=True)
        layers = self.sizes.layers
        for recomputed in {"auto": range(layers + 1), True: [layers], False: [0]}[self.recompute]:
            yield replace(plan, recomputed=recomputed)
        if self.recompute is False:
            return
        tiled = bool(self.sizes.mlp)
        if tiled:
            yield replace(plan, recomputed=layers, tiled=True)
        if self.sizes.host:
            yield replace(plan, recomputed=layers, tiled=tiled, offloaded=True)

    def no_fit(self, ranks: int, sequence: int, sharded: bool) -> UserError:
        """Says what would fit."""
        sizes = self.sizes
        plan = self.thriftiest()
        cures = []
        if not plan.recomputed:
            cures.append("model.activation_checkpointing auto")
        offloaded = replace(plan, offloaded=True)
        if sizes.host and plan.recomputed and offloaded.bytes(sizes) <= sizes.room:
            cures.append(f"{offloaded.host_bytes(sizes) / GIB:.1f} GiB of free host memory for each rank")
        if spread := self._devices_that_fit(plan, ranks, sharded):
            devices, factor = spread
            cures.append(f"{devices} devices with parallel.sharding fsdp and parallel.sequence {sequence * factor}")
        shorter = (plan.tokens >> power for power in range(1, plan.tokens.bit_length() - 3))
        if tokens := next((tokens for tokens in shorter if replace(plan, tokens=tokens).fits(sizes)), None):
            cures.append(f"batch.max_length {tokens * sequence} (and batch.tokens_per_device at most {tokens})")
        else:
            cures.append(THRIFT)
        return UserError(
            f"Even the thriftiest plan does not fit: {plan.describe(sizes)}, of which weights and optimizer "
            f"take {sizes.resident / GIB:.1f}. Use {', or '.join(cures)}."
        )

    def _devices_that_fit(self, plan: Plan, ranks: int, sharded: bool) -> tuple[int, int] | None:
        """The fewest, and how many times more of them must share a row."""
        for factor in (2**power for power in range(1, 11)):
            resident = self.sizes.resident / (factor if sharded else factor * ranks)
            for longer in (1, factor):
                spread = replace(self.sizes, resident=resident, gathered=self.sizes.gathered * longer)
                if replace(plan, tokens=math.ceil(plan.tokens / longer)).fits(spread):
                    return ranks * factor, longer
        return None


def too_large(resident: float, limit: float, ranks: int) -> UserError:
    devices = max(math.ceil(2 * resident / limit), ranks)  # half of each device is left for activations
    return UserError(
        f"Weights and optimizer alone take {resident / GIB:.3g} GiB, and a device has {limit / GIB:.3g}. "
        f"Use {devices} devices with parallel.sharding fsdp, or {THRIFT}."
    )
