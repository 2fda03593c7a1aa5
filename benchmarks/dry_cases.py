"""The cases of the dry run."""

from dataclasses import dataclass, field

import numpy as np

LORA = ("--model.lora.rank=16",)
QLORA = (*LORA, "--model.quantize=4bit")
GRAPHS = ("--model.cuda_graphs=true",)


@dataclass(frozen=True)
class Case:
    shape: str
    card: str
    flags: tuple[str, ...] = ()
    samples: int = 32  # in a step
    length: int = 350  # of a sample's own tokens, in the median
    spread: float = 0.6  # of the lengths' logarithm
    prefix: int = 0  # tokens with which all samples begin
    trained: float = 0.6  # the share of a sample's own tokens, at its end
    most_launches: int | None = field(default=None, kw_only=True)
    step_count: int = field(default=4, kw_only=True)
    min_replayed_steps: int = field(default=0, kw_only=True)
    compiled: bool = field(default=False, kw_only=True)  # after its first steps, as with model.compile auto
    generated_sequences: int = field(default=0, kw_only=True)

    def records(self) -> list[dict[str, list[int]]]:
        random = np.random.default_rng(0)
        start = random.integers(3, 300, self.prefix).tolist()
        records = []
        for length in (
            random.lognormal(np.log(self.length), self.spread, self.samples * self.step_count)
            .clip(max=max(4096, self.length))
            .round()
        ):
            own = random.integers(3, 300, max(int(length), 8)).tolist()
            prompt = int(len(own) * (1 - self.trained))
            records.append({"input_ids": start + own, "labels": [-100] * (self.prefix + prompt) + own[prompt:]})
        return records


DOCUMENT = {"samples": 1, "spread": 0, "trained": 1}
CHAT_RUN = {"samples": 8, "spread": 0.9, "step_count": 100, "min_replayed_steps": 90, "generated_sequences": 64}
CASES = {
    "135m-t4": Case("smollm2-135m", "T4", LORA, length=200),
    "0.5b-t4-shared": Case("qwen2.5-0.5b", "T4", LORA, length=100, prefix=300),
    "0.6b-t4": Case("qwen3-0.6b", "T4", length=200),
    "1.5b-4090": Case("qwen2.5-1.5b", "4090", length=200, spread=0, trained=0.5, most_launches=120_400 // 5),
    "0.6b-4090-shared": Case("qwen3-0.6b", "4090", length=300, prefix=2500),
    "gemma-4090": Case("gemma3-1b", "4090", LORA, length=200),
    "8b-4090-qlora": Case("llama-8b", "4090", QLORA, samples=16),
    "1.7b-a100-shared": Case("smollm2-1.7b", "A100", LORA, length=500, prefix=2000),
    "1.7b-a100": Case("qwen3-1.7b", "A100"),
    "1b-a100-32k": Case("llama-1b", "A100", (*LORA, "--model.memory_limit_gib=5.6"), length=2**15, **DOCUMENT),
    "1b-h100": Case("llama-1b", "H100", samples=16),
    "8b-h100": Case("llama-8b", "H100", LORA, samples=16),
    "8b-a100-64k": Case("llama-8b", "A100", LORA, length=2**16, **DOCUMENT),
    "30b-a3b-h100": Case("qwen3-30b-a3b", "H100", LORA, samples=16),
    "0.6b-h100-chat": Case("qwen3-0.6b", "H100", LORA, **CHAT_RUN),
    "0.6b-h100-qlora-chat": Case("qwen3-0.6b", "H100", QLORA, **CHAT_RUN),
    "qwen3.5-h100-chat": Case("qwen3.5-0.8b", "H100", LORA, **CHAT_RUN),
    "1.7b-h100-generation": Case("qwen3-1.7b", "H100", LORA, generated_sequences=64),
    "0.6b-h100-compiled": Case("qwen3-0.6b", "H100", (*LORA, *GRAPHS), samples=8, compiled=True),
    "1b-h100-qlora-compiled": Case("llama-1b", "H100", (*QLORA, *GRAPHS), samples=8, compiled=True),
    "qwen3.5-h100-compiled": Case("qwen3.5-0.8b", "H100", (*LORA, *GRAPHS), samples=8, compiled=True),
    "tiny": Case("tiny", "4090", length=100, prefix=100),
    "tiny-hybrid": Case("tiny-hybrid", "H100", LORA, samples=8),
    "tiny-graphs": Case("tiny", "H100", (*LORA, *GRAPHS), samples=8, min_replayed_steps=3, generated_sequences=8),
    "tiny-t4": Case("tiny", "T4", LORA, length=100),
    "tiny-compiled": Case("tiny", "T4", (*LORA, *GRAPHS), samples=4, length=100, compiled=True),
}
