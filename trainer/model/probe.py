"""Checks the fast path against the model's own forward pass, and turns on only what agrees."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from trainer.batch import Batch, Sample
from trainer.data.batching.collate import Collator
from trainer.data.batching.prefixes import SHORTEST_PREFIX
from trainer.errors import first_line
from trainer.model.attention.choose import Call, choose
from trainer.model.attention.rule import Rule
from trainer.model.kernel_check import Gather
from trainer.model.network import Network, evaluating, in_mode
from trainer.model.patches import Patches
from trainer.model.quiet import quietly
from trainer.model.recurrent import choose as recurrent
from trainer.model.recurrent.interface import Recurrence
from trainer.model.recurrent.packages import Call as RecurrentCall

SumShards = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Findings:
    network: Network  # with all that agreed turned on
    obstacle: str | None = None  # why samples cannot share a row
    alone: bool = False  # not even padding is harmless
    shares: bool = False  # samples can share a prefix
    calls: tuple[Call, ...] = ()  # each layer's attention
    recurrent_calls: tuple[RecurrentCall, ...] = ()  # and its convolutions and scans

    @property
    def causal(self) -> bool:
        return all(call.rule.causal for call in self.calls)

    @property
    def key_heads(self) -> int:
        """Divides every layer's key heads."""
        return math.gcd(*(call.key_heads for call in self.calls)) or 1

    @property
    def fused(self) -> bool:
        """Whether every attention layer runs a kernel that takes the whole row."""
        chosen = {(choice.head_size, choice.window) for choice in self.network.attention_choices}
        return bool(self.calls) and all((call.head_size, call.rule.window) in chosen for call in self.calls)

    @property
    def max_packed_length(self) -> float:
        """The longest sample that runs packed, which generation can exceed although training did not."""
        indexers = self.network.indexers
        indexer_budget = indexers.budget if indexers.choose_among(indexers.budget + 1) else math.inf
        reaches = _find_mask_reaches(self.network.config, self.calls).values()
        return min(rope_switch(self.network.config), indexer_budget, *reaches)


class Obstacle(Exception):
    """Says why samples cannot share a row."""


def samples(network: Network, lengths: Sequence[int] = (5, 4, 3), prefix: int = SHORTEST_PREFIX) -> list[Sample]:
    """Random samples that begin alike. Ids come from the middle of the vocabulary, away from special tokens."""
    random = np.random.default_rng(0)
    size = network.config.vocab_size
    start, *tails = (random.integers(size // 4, size // 2, length) for length in (prefix, *lengths))
    texts = [np.concatenate([start, tail]) for tail in tails]
    return [Sample(ids, network.head.probe_labels(ids)) for ids in texts]


def collated(network: Network, texts: Sequence[Sample] | None = None, share_prefixes: bool = False) -> Batch:
    """Samples, by default the probe's, laid out in a way that the network can run."""
    collator = Collator(
        "pack" if network.packed else "pad_to_longest",
        pad_token_id=getattr(network.config, "pad_token_id", 0) or 0,
        share_prefixes=share_prefixes,
        shift=network.head.predicts_next,
    )
    return collator(texts or samples(network))


def run(network: Network, observer: Callable[[Call | RecurrentCall], None] | None = None) -> None:
    """One forward pass over the probe's samples, for hooks to watch. `observer` hears wherever positions meet."""
    batch = collated(network).to(network.device)
    more_inputs = {} if observer is None else {"attention_observer": partial(_observe_attention, observer)}
    with torch.no_grad(), Patches() as patches:
        patches.set(network.recurrence, "observer", observer)
        network.whole(lambda: network.hidden(batch, **more_inputs))


def _observe_attention(
    observer: Callable[[Call], None], rule: Rule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> None:
    observer(Call(rule, q.shape[1], k.shape[1], q.shape[2], v.shape[2], q.dtype, sinks is not None))


def agrees(
    network: Network,
    batch: Batch,
    sum_shards: SumShards = lambda tensor: tensor,
    training: bool = False,
    stock_logits: list[Tensor] | None = None,
) -> bool:
    """Whether a batch of the probe's samples, or a shard of it, gives the logits that each sample gives alone.

    `stock_logits` is the result of `compute_stock_logits`, if the caller has it already.
    """
    batch = batch.to(network.device)

    def compare() -> bool:
        found = logits(network, batch, sum_shards)
        alone = stock_logits or compute_stock_logits(network)
        positions = batch.position_ids.flatten()[batch.targets.positions[batch.targets.uses]]
        starts = torch.tensor([0, *map(len, alone)], device=network.device).cumsum(0)
        expected = torch.cat(alone)[starts[batch.targets.samples] + positions].float()
        return is_close(network, found, expected)

    with torch.no_grad(), in_mode(network.model, training):
        return network.whole(compare)


def compute_stock_logits(network: Network) -> list[Tensor]:
    """Returns the logits of each of the probe's samples alone. Call it inside the network's `whole`."""
    with network.as_stock():
        texts = (torch.tensor(sample.input_ids, device=network.device)[None] for sample in samples(network))
        return [network.stock.forward(input_ids=ids, **network.options()).logits.flatten(0, -2) for ids in texts]


def is_close(network: Network, found: Tensor, expected: Tensor) -> bool:
    """Whether logits differ by no more than the network's rounding."""
    tolerance = 1e-4 if network.dtype == torch.float32 else 0.1
    return bool((found - expected).norm() <= tolerance * expected.norm())


@quietly()  # the model's own passes warn of slow kernels that training will not use
def probe(plain: Network, longest: int, all_gather: Gather) -> Findings:
    """`longest` is the most tokens in a sample that the model will see. All ranks call this."""
    with torch.no_grad(), evaluating(plain.model):
        expected = plain.whole(partial(compute_stock_logits, plain))
    chunked = _with_head_apart(plain, expected)
    try:
        findings = _packed(replace(chunked, packed=True), longest, expected)
    except Obstacle as obstacle:
        # Even padding changes such rotary positions, and how an indexer breaks ties.
        by_length = rope_switch(plain.config) < math.inf or plain.indexers.choose_among(longest)
        alone = by_length or not agrees(chunked, collated(chunked), stock_logits=expected)
        return Findings(chunked, str(obstacle), alone)
    network = replace(
        findings.network,
        attention_choices=choose(findings.calls, plain.device, longest, all_gather),
        recurrence=Recurrence(plain.body, recurrent.choose(findings.recurrent_calls, plain.device, all_gather)),
    )
    findings = replace(findings, network=network)
    if findings.causal and plain.head.predicts_next and not plain.balance:
        return replace(findings, shares=agrees(network, collated(network, share_prefixes=True), stock_logits=expected))
    return findings


@quietly()
def reads_future_tokens(findings: Findings) -> bool:
    """Returns whether a position's logits depend on later tokens."""
    network = findings.network
    if network.packed:  # its attention has been observed
        return not findings.causal
    first, second = (sample.input_ids for sample in samples(network, lengths=(8, 8), prefix=2))

    def compute_prefix_logits(ids: np.ndarray) -> Tensor:
        with network.as_stock():
            return network.stock.forward(**network.stock_inputs(Sample(ids, ids))).logits[0, :2].float()

    with torch.no_grad(), evaluating(network.model):
        return not network.whole(lambda: is_close(network, *map(compute_prefix_logits, (first, second))))


def is_random(network: Network) -> bool:
    """Whether a forward pass draws random numbers, as dropout and router noise do."""

    def state() -> Tensor:
        return torch.cuda.get_rng_state(network.device) if network.device.type == "cuda" else torch.get_rng_state()

    before = state()
    run(network)
    return not torch.equal(before, state())


def _with_head_apart(plain: Network, stock_logits: list[Tensor]) -> Network:
    outputs = []
    with plain.body.register_forward_hook(lambda _, __, output: outputs.append(type(output))):
        run(plain)
    try:
        chunked = replace(plain, body_output=outputs[0])
        return chunked if agrees(chunked, collated(chunked), stock_logits=stock_logits) else plain
    except torch.OutOfMemoryError:
        raise
    except Exception:  # any model can arrive here
        return plain


def _packed(network: Network, longest: int, stock_logits: list[Tensor]) -> Findings:
    """Raises an `Obstacle` unless samples can share a row."""
    config = network.config
    if not network.chunked:
        raise Obstacle("its head cannot run apart from its body")
    if longest > rope_switch(config):
        raise Obstacle(f"its rotary positions change with the length of the row past {rope_switch(config)} tokens")
    if network.indexers.choose_among(longest):
        raise Obstacle(f"an indexer picks the keys of samples longer than {network.indexers.budget:,} tokens")
    observed: list[Call | RecurrentCall] = []
    try:
        run(network, observed.append)
        # Some layers take another path while they train.
        leaks = _leaks(network, training=False) or _leaks(network, training=True) or _mixes_ids(network)
        with in_mode(network.model, training=True):
            repeatable = not is_random(network)
        same = agrees(network, collated(network), stock_logits=stock_logits)
        if same and repeatable:
            same = agrees(network, collated(network), training=True)
    except torch.OutOfMemoryError:
        raise
    except NotImplementedError as error:
        raise Obstacle(str(error)) from error
    except Exception as error:  # any model can arrive here
        raise Obstacle(f"its layers fail on a packed row ({first_line(error)})") from error
    if leaks:
        raise Obstacle("its layers carry information from one sample in a row to the next")
    if not same or not observed:
        raise Obstacle("its packed logits differ from its own")
    calls = tuple(call for call in observed if isinstance(call, Call))
    for name, reach in _find_mask_reaches(config, calls).items():
        if longest > reach:
            raise Obstacle(f"it applies {name} through a mask")
    return Findings(network, calls=calls, recurrent_calls=tuple(c for c in observed if not isinstance(c, Call)))


def _find_mask_reaches(config: PretrainedConfig, calls: Sequence[Call]) -> dict[str, int]:
    """Returns the config's limits on attention that reach no attention call, and so exist only in a mask."""
    local = set(getattr(config, "layer_types", None) or ["any"]) != {"full_attention"}
    if not local or any(call.rule.window for call in calls):
        return {}
    return {
        name: reach for name in ("sliding_window", "attention_chunk_size") if (reach := getattr(config, name, None))
    }


def _leaks(network: Network, training: bool) -> bool:
    """Poisons a sample's neighbours. A leak can be smaller than rounding, but NaN survives any scale."""
    batch = collated(network).to(network.device)

    def poison(_: nn.Module, __: object, states: Tensor) -> Tensor:
        return states.masked_fill((batch.owners != 1)[..., None], torch.nan)

    embeddings = network.stock.get_input_embeddings()
    with embeddings.register_forward_hook(poison), torch.no_grad(), in_mode(network.model, training):
        found = network.whole(lambda: logits(network, batch, lambda tensor: tensor))
    return bool((found.isnan().any(1) & (batch.targets.samples == 1)).any())


def _mixes_ids(network: Network) -> bool:
    """Whether a sample's lookups depend on its neighbours' ids, as those of n-grams do. No NaN can show that."""
    batch = collated(network).to(network.device)
    own = batch.owners == 1

    def lookups(input_ids: Tensor) -> list[Tensor]:
        found: list[Tensor] = []

        def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            found.extend(ids[own] for ids in inputs[:1] if isinstance(ids, Tensor) and ids.shape[:2] == own.shape)

        with Patches() as hooks, torch.no_grad(), evaluating(network.model):
            for module in network.body.modules():
                if isinstance(module, nn.Embedding):
                    hooks.hook(module.register_forward_pre_hook(note))
            network.whole(lambda: network.hidden(replace(batch, input_ids=input_ids)))
        return found

    changed = torch.where(own, batch.input_ids, batch.input_ids + 1)
    return not all(map(torch.equal, lookups(batch.input_ids), lookups(changed)))


def logits(network: Network, batch: Batch, sum_shards: SumShards) -> Tensor:
    """[uses, vocabulary]"""
    features = network.features(batch, network.hidden(batch).states, sum_shards)
    spare = features.new_zeros(1, features.shape[1])  # a shard may have no target, and heads reject empty input
    return network.logits(torch.cat([features, spare]))[batch.targets.uses].float()


def rope_switch(config: PretrainedConfig) -> float:
    """The row length past which a model recomputes its rotary frequencies."""
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if settings.get("rope_type") == "longrope":
            return settings.get("original_max_position_embeddings", config.max_position_embeddings)
        if settings.get("rope_type") == "dynamic":
            return config.max_position_embeddings
    return math.inf
