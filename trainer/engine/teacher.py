"""A frozen model whose logits a loss reads. It runs packed, and its head a chunk at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from trainer.batch import IGNORED, Batch, Sample, on_device
from trainer.data.batching.collate import Collator
from trainer.data.batching.plan import plan_step
from trainer.data.pictures.processor import Processor
from trainer.data.render.tokenizer import load_config, load_tokenizer
from trainer.engine.annotator import logits_alone
from trainer.engine.layout import within_findings
from trainer.engine.measure import device_bytes
from trainer.engine.memory import GIB, Sizes
from trainer.engine.passes import Passes
from trainer.errors import UserError
from trainer.model.adapter import SavedAdapter
from trainer.model.experts.install import group_experts
from trainer.model.heads import Head
from trainer.model.linear_kernels import tune_cpu
from trainer.model.load import load_model
from trainer.model.network import Network, layers
from trainer.model.patches import Patches
from trainer.parallel import place
from trainer.parallel.mesh import Mesh
from trainer.recipe import ModelConfig, Recipe, require

LOGIT_FACTOR = 2.5  # its logits and both softmaxes, beside the student's logits alone
LIVE_ROWS = 4  # of a layer's widest product, at once in a pass without gradients


@dataclass(frozen=True)
class _Logits:
    """Computes the rows that it is asked for."""

    network: Network
    features: Tensor  # [targets, width]

    @torch.no_grad()
    def __getitem__(self, span: slice) -> Tensor:
        return self.network.logits(self.features[span])


@dataclass(frozen=True)
class Teacher:
    """It lays a micro-batch's samples out for itself, so it need not pack, share or shard as the student does."""

    passes: Passes
    collator: Collator
    weight_bytes: float
    name: str = "teacher"

    @torch.no_grad()
    def __call__(self, passes: Passes, samples: Sequence[Sample], shard: Batch, chunk: int) -> _Logits:
        network = self.passes.network
        mesh = self.passes.mesh
        starts = np.cumsum([0, *map(len, samples)])
        predicts = [np.append(sample.labels[1:] != IGNORED, False) for sample in samples]
        numbers = on_device(torch.from_numpy(np.concatenate([[0], *predicts]).cumsum()), mesh.device)
        table = None  # the features of each target of each sample
        tokens = 1 if self.passes.findings.alone else shard.input_ids.numel() * mesh.sequence
        for indices in plan_step(samples, self.collator, tokens):
            own = self.passes.shard(self.collator([samples[index] for index in indices])).to(mesh.device)
            features = network.features(own, network.hidden(own).states, self.passes.sum_shards)
            if table is None:
                table = features.new_zeros(sum(map(np.count_nonzero, predicts)), features.shape[1])
            table[numbers[_tokens(own, starts[indices])]] = features[own.targets.uses]
        if table is None:
            return _Logits(network, torch.empty(0))
        used = self.passes.sum_shards(table)[numbers[_tokens(shard, starts)]]
        features = used.new_empty(len(shard.targets), used.shape[1])
        features[shard.targets.uses] = used  # the uses of one target have one prefix, and so the same features
        return _Logits(network, features)

    def alone(self, sample: Sample) -> Tensor:
        return logits_alone(self.passes.network, sample)

    def planned(self, sizes: Sizes) -> Sizes:
        network = self.passes.network
        in_layers = nn.ModuleList(layers(network.stock)).parameters()
        widest = max((max(parameter.shape) for parameter in in_layers if parameter.ndim > 1), default=0)
        features = network.config.hidden_size if network.chunked else network.config.vocab_size
        return replace(
            sizes,
            resident=sizes.resident + self.weight_bytes,
            logits=sizes.logits * LOGIT_FACTOR,
            annotations=(LIVE_ROWS * widest + 2 * features) * network.dtype.itemsize,
        )


def load_teacher(
    settings: ModelConfig,
    dtype: torch.dtype,
    mesh: Mesh,
    longest: int,
    share_prefixes: bool,
    processor: Processor | None,
    adapter: SavedAdapter | None = None,
) -> Teacher:
    """Whole on each rank. All ranks call this. `processor` is the teacher's, if it is to see pictures."""
    model = load_model(settings, load_config(settings), Head(), [], dtype, mesh.device)
    if adapter:
        model = adapter.continued(model, settings, Head(), load_tokenizer(Recipe(model=settings)))
    model.requires_grad_(False).eval()
    storage = place.storage(model, dtype, split_master=False, sees=bool(processor))
    needed = place.resident_bytes(model, storage, dtype, 0, 1)
    student = torch.cuda.memory_allocated(mesh.device) if mesh.device.type == "cuda" else 0
    free = min(mesh.all_gather(device_bytes(mesh.device, None) - student))
    problem = f"distill.teacher {settings.name} takes {needed / GIB:.3g} GiB, and a device has {free / GIB:.3g} free"
    require(needed < free, f"{problem}. Choose a smaller teacher, or one that is stored quantised.")
    place.replicate(model, mesh, storage)

    patches = Patches()  # the model is ours alone, so they stay
    plain = Network.plain(model, Head(), dtype, balance=0.0, processor=processor)
    group_experts(plain, patches)
    try:
        passes = Passes.probed(plain, mesh, longest)
    except UserError as error:
        raise UserError(f"distill.teacher {settings.name}: {error}") from error
    if mesh.device.type == "cpu" and dtype == torch.float32:
        tune_cpu(model, patches)
    collator = Collator(pad_token_id=getattr(plain.config, "pad_token_id", 0) or 0, share_prefixes=share_prefixes)
    return Teacher(passes, within_findings(collator, passes.findings), needed)


def _tokens(batch: Batch, starts: np.ndarray) -> Tensor:
    """For each use of a target, its token's number among all the samples' tokens."""
    targets = batch.targets
    positions = batch.position_ids.flatten()[targets.positions[targets.uses]]
    return on_device(torch.from_numpy(starts), positions.device)[targets.samples] + positions
