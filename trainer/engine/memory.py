"""What a way of running a step costs in memory and in time. Arithmetic on measured sizes."""

import math
from dataclasses import dataclass
from statistics import fmean

from trainer.data.batching.plan import KEYS_PER_TOKEN

GIB = 2**30
TILES = 8
RESERVE = 0.02  # of the limit, for libraries' workspaces and kernels
FRAGMENTATION = 1.1  # what the allocator holds, over what comes and goes in a step
TOKEN_BYTES = 128  # ids, positions, targets and their weights
HEAD_STATES = 7  # hidden states beside the head: what the final norm keeps, the targets' copies and their gradients
LAYER_GRADIENTS = 0.4  # what a layer's backward pass holds at once, as a share of what its forward pass kept
NORM_STATES = 9  # or, if that is more, so many hidden states: a norm's backward pass makes several in fp32
EXPERT_STATES = 3.5  # or so many for each chosen expert, whose outputs are weighted in fp32 and sorted back
POOL_FACTOR = 1.1  # what the graphs' pool reserves, over the peak of an eager pass
POOL_OVERHEAD_BYTES = 8 * 2**20  # the unused ends of its segments
GATHERED_COPIES = 8  # of other ranks' keys: as gathered and as selected, their gradients, and the kernel's
GRAPH_PADDING = 1.05  # tokens computed under CUDA graphs, over real ones
REPLAY_LAUNCH_RATIO = 0.2  # the host's time for a replayed layer, over that for an eager one
CAPTURE_PASSES = 20  # capturing and checking all graphs takes as long as this many eager passes
LEAN_SLOWDOWN = 1.08
TILED_SLOWDOWN = 1.15
OFFLOADED_SLOWDOWN = 1.1


@dataclass(frozen=True)
class Sizes:
    """Bytes on one rank."""

    limit: float
    host: float  # what can be offloaded; 0 if nothing
    resident: float  # weights, gradients and optimizer state
    update: float  # temporaries once the activations are gone: the optimizer's, or the embedding's gradient
    layers: int
    layer: float  # what a layer keeps of each token for the backward pass
    casts: float  # what a layer keeps whatever the tokens: its fp32 weights in half precision
    matrix: float  # the temporaries of a layer's largest matrix: its gradient, or its dequantised copy
    mlp: float  # the part of `layer` that the MLP keeps; 0 if it cannot be tiled
    state: float  # one token's hidden state
    logits: float  # one target's logits, with all that the loss makes of them
    head: float  # the temporaries of the head's own matrix
    elementwise: float = 0  # the part of `layer` that a lean plan makes again; 0 where that does not pay
    experts: int = 0  # that each token goes to
    head_cast: float = 0  # the part of `head` that lasts through the loss
    bare_logits: float = 0  # the part of `logits` that is left when the head's gradient is taken
    annotations: float = 0  # what another model, such as a teacher, takes for each token
    key: float = 0  # in attention's backward pass, each key that is gathered for a shared prefix
    mixer_outputs: float = 0  # of a layer's attention or scans for a token, which exist twice under CUDA graphs
    gathered: float = 0  # the other ranks' keys and values, for each of one's own tokens

    @property
    def room(self) -> float:
        """The most that a plan may take."""
        return self.resident + ((1 - RESERVE) * self.limit - self.resident) / FRAGMENTATION


@dataclass(frozen=True)
class Pace:
    """Seconds on one rank. Only their ratios decide anything."""

    layer: float  # for a token, forward and back
    recomputation: float  # what recomputing adds to a layer, as a share
    head: float  # for a target
    launches: float  # the host's for a layer, whatever the tokens
    ridge: int  # a product takes as long as if it had this many more rows, since it must read its weights
    sparsity: float = 1  # a layer's weights, over those that one token meets
    step_count: int = 1  # in the run, which one-time costs are spread over


@dataclass(frozen=True)
class Load:
    """One step's work on one rank."""

    tokens: float  # computed, if all of it were one micro-batch
    targets: float
    keys: float = 0  # gathered for shared prefixes
    prefix: float = 0  # what each further micro-batch computes again
    sample: float = 0  # the usual sample's own tokens

    def micro_batches(self, most: int) -> int:
        if self.tokens <= most and self.keys <= KEYS_PER_TOKEN * most:
            return 1
        room = max(most - self.prefix - self.sample / 2, self.sample, 1)
        return max(math.ceil((self.tokens - self.prefix) / room), math.ceil(self.keys / (KEYS_PER_TOKEN * most)), 1)


@dataclass(frozen=True)
class Plan:
    tokens: int  # on one device at once
    recomputed: int = 0  # layers
    tiled: bool = False
    offloaded: bool = False
    chunk: int = 1024  # targets whose logits exist at once
    keys: float = 0  # the most that a micro-batch gathers for shared prefixes
    graphed: bool = False  # micro-batches replay CUDA graphs
    lean: bool = False  # layers that are not recomputed whole still recompute their element-wise results
    keeps_keys: bool = False  # attention keeps its gathered keys instead of running again
    fill: int = 0  # samples are packed up to this, if only the longest one needs `tokens`

    def bytes(self, sizes: Sizes) -> float:
        """At the step's peak."""
        inputs = self.tokens * (TOKEN_BYTES + sizes.annotations)
        updating = sizes.update + 2 * self.tokens * sizes.state
        if self.graphed:
            return sizes.resident + inputs + self.pool_bytes(sizes) + max(self._head(sizes), updating)
        at_work = max(self._backward(sizes, self.tokens), self._kept(sizes, self.tokens) + self._head(sizes))
        return sizes.resident + inputs + max(at_work, updating)

    def pool_bytes(self, sizes: Sizes) -> float:
        """Returns what the CUDA graphs keep reserved between steps."""
        copies = self.tokens * sizes.layers * sizes.mixer_outputs
        return POOL_FACTOR * (self._backward(sizes, self.tokens) + copies) + POOL_OVERHEAD_BYTES if self.graphed else 0

    def _head(self, sizes: Sizes) -> float:
        targets = min(self.chunk, self.tokens)
        in_loss = targets * sizes.logits + sizes.head_cast
        in_product = targets * sizes.bare_logits + sizes.head
        return max(in_loss, in_product) + HEAD_STATES * self.tokens * sizes.state

    def _kept(self, sizes: Sizes, tokens: int) -> float:
        """Between the forward and the backward pass."""
        inputs = 0 if self.offloaded else self.recomputed * tokens * sizes.state
        layer = sizes.layer - sizes.elementwise if self.lean else sizes.layer
        keys = self.keys * sizes.key if self.keeps_keys else 0
        return (sizes.layers - self.recomputed) * (tokens * layer + sizes.casts + keys) + inputs + tokens * sizes.state

    def _backward(self, sizes: Sizes, tokens: int) -> float:
        """One layer is at work: its gradients add to what it keeps, and a recomputed one must first rebuild that."""
        active = sizes.layer - sizes.mlp * (1 - 1 / TILES) if self.tiled else sizes.layer
        if self.recomputed == sizes.layers:
            rebuilt = tokens * active + sizes.casts
        else:
            rebuilt = tokens * sizes.elementwise if self.lean else 0
        keys = self.keys * tokens / self.tokens * sizes.key + tokens * sizes.gathered * GATHERED_COPIES
        states = max(NORM_STATES, EXPERT_STATES * sizes.experts)
        gradients = tokens * max(LAYER_GRADIENTS * active, states * sizes.state)
        return self._kept(sizes, tokens) + rebuilt + max(gradients, keys) + sizes.matrix

    def host_bytes(self, sizes: Sizes) -> float:
        """Pinned blocks come in powers of two and are never given back, so shorter rows may add as much again."""
        if not self.offloaded:
            return 0
        block = 2 ** math.ceil(math.log2(self.tokens * sizes.state))
        return 2 * self.recomputed * block

    def fits(self, sizes: Sizes) -> bool:
        return self.bytes(sizes) <= sizes.room and self.host_bytes(sizes) <= sizes.host

    def seconds(self, sizes: Sizes, pace: Pace, loads: list[Load]) -> float:
        """Of a mean step."""
        return fmean(self._seconds(sizes, pace, load) for load in loads)

    def _seconds(self, sizes: Sizes, pace: Pace, load: Load) -> float:
        batches = load.micro_batches(self.fill or self.tokens)
        tokens = (load.tokens + (batches - 1) * load.prefix) / batches
        layer = (tokens + pace.ridge * pace.sparsity) * pace.layer
        if self.graphed:
            layer = max(GRAPH_PADDING * layer, REPLAY_LAUNCH_RATIO * pace.launches)
            layer += CAPTURE_PASSES * pace.launches / (pace.step_count * batches)
        else:
            layer = max(layer, pace.launches)
        body = batches * layer * (sizes.layers + self.recomputed * pace.recomputation)
        if self.lean:
            body *= LEAN_SLOWDOWN
        if self.tiled:
            body *= TILED_SLOWDOWN
        if self.offloaded:
            body *= OFFLOADED_SLOWDOWN
        chunks = batches * math.ceil(load.targets / batches / self.chunk)
        return body + (load.targets + chunks * pace.ridge) * pace.head

    def describe(self, sizes: Sizes) -> str:
        parts = [f"{self.tokens:,} tokens a device"]
        parts.append(
            f"{self.recomputed} of {sizes.layers} layers recomputed" if self.recomputed else "no recomputation"
        )
        if self.graphed:
            parts.append("CUDA graphs")
        if self.tiled:
            parts.append("MLPs tiled")
        if self.offloaded:
            parts.append("layer inputs offloaded to the host")
        return f"{', '.join(parts)}; about {self.bytes(sizes) / GIB:.1f} of {sizes.limit / GIB:.1f} GiB"
