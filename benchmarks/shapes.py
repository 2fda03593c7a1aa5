"""The shapes of published models, to build with random weights or none."""

from transformers import AutoConfig, PretrainedConfig


def _decoder(
    kind: str, *, layers: int, width: int, mlp: int, heads: int, key_heads: int, head_size: int, **more
) -> dict:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_size,
        **more,
    }


UNTIED = {"tie_word_embeddings": False}
SMOL = {"vocab_size": 49152}
QWEN = {"vocab_size": 151936}
LLAMA = {"vocab_size": 128256}
GEMMA = {"vocab_size": 262144, "sliding_window": 512}
QWEN_30B = QWEN | UNTIED | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MID_EXPERTS = SMOL | {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
TINY_EXPERTS = SMOL | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def _delta_net(heads: int, head_size: int) -> dict:
    return {
        "linear_num_key_heads": heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": head_size,
        "linear_value_head_dim": head_size,
    }


# fmt: off
SHAPES = {
    "smollm2-135m": _decoder("llama", layers=30, width=576, mlp=1536, heads=9, key_heads=3, head_size=64, **SMOL),
    "smollm2-1.7b": _decoder("llama", layers=24, width=2048, mlp=8192, heads=32, key_heads=32, head_size=64, **SMOL),
    "qwen2.5-0.5b": _decoder("qwen2", layers=24, width=896, mlp=4864, heads=14, key_heads=2, head_size=64, **QWEN),
    "qwen2.5-1.5b": _decoder("qwen2", layers=28, width=1536, mlp=8960, heads=12, key_heads=2, head_size=128, **QWEN),
    "qwen3-0.6b": _decoder("qwen3", layers=28, width=1024, mlp=3072, heads=16, key_heads=8, head_size=128, **QWEN),
    "qwen3-1.7b": _decoder("qwen3", layers=28, width=2048, mlp=6144, heads=16, key_heads=8, head_size=128, **QWEN),
    "gemma3-1b": _decoder("gemma3_text", layers=26, width=1152, mlp=6912, heads=4, key_heads=1, head_size=256, **GEMMA),
    "llama-1b": _decoder("llama", layers=16, width=2048, mlp=8192, heads=32, key_heads=8, head_size=64, **LLAMA),
    "llama-8b": _decoder(
        "llama", layers=32, width=4096, mlp=14336, heads=32, key_heads=8, head_size=128, **LLAMA, **UNTIED
    ),
    "qwen3-30b-a3b": _decoder(
        "qwen3_moe", layers=48, width=2048, mlp=6144, heads=32, key_heads=4, head_size=128, **QWEN_30B
    ),
    "qwen3-30b-a3b-quarter": _decoder(
        "qwen3_moe", layers=12, width=2048, mlp=6144, heads=32, key_heads=4, head_size=128, **QWEN_30B
    ),
    "qwen3.5-0.8b": _decoder(
        "qwen3_5_text", layers=24, width=1024, mlp=3584, heads=8, key_heads=2, head_size=256, vocab_size=248320,
        **_delta_net(16, 128),
    ),
    # For a CPU
    "mid-hybrid": _decoder(
        "qwen3_5_text", layers=8, width=512, mlp=1792, heads=4, key_heads=2, head_size=128, **SMOL, **_delta_net(8, 64)
    ),
    "mid-experts": _decoder(
        "qwen3_moe", layers=4, width=512, mlp=1536, heads=8, key_heads=2, head_size=64, **MID_EXPERTS
    ),
    # For tests and rehearsals
    "tiny": _decoder("llama", layers=2, width=64, mlp=128, heads=4, key_heads=2, head_size=16, **SMOL),
    "tiny-hybrid": _decoder(
        "qwen3_5_text", layers=4, width=64, mlp=128, heads=4, key_heads=2, head_size=16, **SMOL, **_delta_net(2, 16)
    ),
    "tiny-experts": _decoder(
        "qwen3_moe", layers=2, width=64, mlp=128, heads=4, key_heads=2, head_size=16, **TINY_EXPERTS
    ),
}
# fmt: on


def config(shape: str) -> PretrainedConfig:
    common = {"max_position_embeddings": 2**22, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    return AutoConfig.for_model(**common | {"tie_word_embeddings": True} | SHAPES[shape])
