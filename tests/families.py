"""Tiny random checkpoints of current model families, laid out as the real ones are published.

    python tests/families.py FOLDER [NAME ...]

As published: the class, the kinds of layer, the weights' names on disk, bf16, towers, multi-token-prediction (MTP)
weights and MXFP4 storage. Stand-ins: the sizes, the tokenizer, the processor files' contents and the MTP block, which
is a copy of a decoder layer.
"""

import json
import re
import sys
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

WIDTH = 64
VOCABULARY = tiny.VOCABULARY + 16  # the last ids stand for pictures, video and sound
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Family:
    title: str  # in the manual
    architecture: str
    text: dict  # the language model's config
    multimodal: dict | None = None  # the rest of the config
    processor: str | None = None
    mtp: tuple[str, str] | None = None  # the prefix of a decoder layer, and that of its copy
    fused_on_disk: bool = False  # as the publisher stored the experts; transformers would split them
    mxfp4: bool = False

    @property
    def installed(self):
        return hasattr(transformers, self.architecture)

    @property
    def model_class(self):
        return getattr(transformers, self.architecture)


def rope(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, **settings}}


def without(settings, name):
    return {key: value for key, value in settings.items() if key != name}


DENSE = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWED = DENSE | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
DELTA_NET = {
    **DENSE,
    **rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True),
    "full_attention_interval": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
DELTA_NET_MOE = {
    **without(DELTA_NET, "intermediate_size"),
    **ROUTED,
    "num_experts": 4,
    "shared_expert_intermediate_size": 32,
}
GEMMA4 = WINDOWED | {"global_head_dim": 32, "final_logit_softcapping": 30.0}
GPT_OSS = WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}

TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": WIDTH}
QWEN_HYBRID = {
    "multimodal": {"vision_config": QWEN_TOWER},
    "processor": "Qwen3VLProcessor",
    "mtp": ("model.language_model.layers.1.", "mtp.layers.0."),
}

FAMILIES = {
    "llama3": Family("Llama 3", "LlamaForCausalLM", DENSE | {"tie_word_embeddings": True}),
    "qwen3": Family("Qwen3", "Qwen3ForCausalLM", DENSE),
    "qwen3_moe": Family("Qwen3 MoE", "Qwen3MoeForCausalLM", DENSE | ROUTED | {"num_experts": 4}),
    "qwen3_vl": Family(
        "Qwen3-VL",
        "Qwen3VLForConditionalGeneration",
        DENSE | rope(mrope_section=[4, 2, 2], mrope_interleaved=True),
        {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
        "Qwen3VLProcessor",
    ),
    "qwen3_5": Family("Qwen3.5", "Qwen3_5ForConditionalGeneration", DELTA_NET, **QWEN_HYBRID),
    "qwen3_5_moe": Family(
        "Qwen3.5 MoE", "Qwen3_5MoeForConditionalGeneration", DELTA_NET_MOE, **QWEN_HYBRID, fused_on_disk=True
    ),
    "qwen4_moe": Family(  # its layout on disk is taken to be Qwen3.5's
        "Qwen4 MoE",
        "Qwen4MoeForConditionalGeneration",
        DELTA_NET_MOE | {"hc_lowrank": 8, "indexer_n_heads": 2, "indexer_head_dim": 16, "indexer_budget": 2048},
        **QWEN_HYBRID,
        fused_on_disk=True,
    ),
    "gemma3": Family(
        "Gemma 3",
        "Gemma3ForConditionalGeneration",
        WINDOWED,
        {
            "vision_config": TOWER | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
        "Gemma3Processor",
    ),
    "gemma4_e": Family(
        "Gemma 4 E",
        "Gemma4ForConditionalGeneration",
        {
            **GEMMA4,
            "num_hidden_layers": 4,
            "layer_types": WINDOWED["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 8,
        },
        {
            "vision_config": GEMMA4_TOWER | {"use_clipped_linears": True},
            "audio_config": without(TOWER, "intermediate_size") | {"output_proj_dims": 32},
        },
        "Gemma4Processor",
    ),
    "gemma4_moe": Family(
        "Gemma 4 MoE",
        "Gemma4ForConditionalGeneration",
        {
            **GEMMA4,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "use_bidirectional_attention": "vision",
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
        {"vision_config": GEMMA4_TOWER},
        "Gemma4Processor",
    ),
    "gpt_oss": Family("gpt-oss in MXFP4", "GptOssForCausalLM", GPT_OSS, mxfp4=True),
    "gpt_oss_bf16": Family("gpt-oss in bf16", "GptOssForCausalLM", GPT_OSS),
    "mistral3": Family(
        "Ministral 3",
        "Mistral3ForConditionalGeneration",
        DENSE | {"model_type": "ministral3"},
        {
            "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 56},
            "tie_word_embeddings": False,
        },
        "PixtralProcessor",
    ),
    "glm4_7_flash": Family(
        "GLM-4.7-Flash",
        "Glm4MoeLiteForCausalLM",
        {
            **without(DENSE, "head_dim"),
            **ROUTED,
            "num_key_value_heads": 4,
            "n_routed_experts": 4,
            "kv_lora_rank": 16,
            "q_lora_rank": 24,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 8,
            "v_head_dim": 16,
        },
        mtp=("model.layers.1.", "model.layers.2."),
    ),
    "nemotron3": Family(
        "Nemotron 3",
        "NemotronHForCausalLM",
        {
            **without(DENSE, "num_hidden_layers"),
            **ROUTED,
            "layers_block_type": ["linear_attention", "moe", "full_attention"],
            "n_routed_experts": 4,
            "moe_shared_expert_intermediate_size": 32,
            "ssm_state_size": 8,
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "n_groups": 2,
            "chunk_size": 16,
        },
        mtp=("backbone.layers.2.", "mtp.layers.0."),
    ),
    "lfm2": Family(
        "LFM2",
        "Lfm2ForCausalLM",
        DENSE | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
}


def config_of(family):
    settings = family.text if family.multimodal is None else family.multimodal | {"text_config": family.text}
    config = family.model_class.config_class(**deepcopy(settings))
    marks = [key for key in vars(config) if re.search(r"(image|video|audio|vision_\w+|[be]o[ia])_token_i", key)]
    for offset, key in enumerate(marks):
        setattr(config, key, tiny.VOCABULARY + offset)
    return config


def save(name, folder):
    """Writes the family's checkpoint, and returns its folder as `model.name` takes it."""
    family = FAMILIES[name]
    folder = Path(folder)
    torch.manual_seed(0)
    model = family.model_class(config_of(family))
    for path, parameter in model.named_parameters():
        if path.endswith("proj_bias"):  # the experts', which start at zero
            torch.nn.init.normal_(parameter, std=0.02)
    transformers.logging.disable_progress_bar()
    model.bfloat16().save_pretrained(folder, save_original_format=not family.fused_on_disk)
    tiny.tokenizer().save_pretrained(folder)
    for file in PROCESSOR_FILES if family.processor else ():
        (folder / file).write_text(json.dumps({"processor_class": family.processor}))

    weights = {key: weight.clone() for key, weight in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    if family.mtp:
        add_mtp(weights, config, *family.mtp)
    if family.mxfp4:
        store_in_mxfp4(weights, config)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return str(folder)


def add_mtp(weights, config, layer, copy):
    copies = {key.replace(layer, copy): weight.clone() for key, weight in weights.items() if key.startswith(layer)}
    assert copies, f"no weight starts with {layer}"
    weights.update(copies)
    weights[f"{copy}eh_proj.weight"] = torch.randn(WIDTH, 2 * WIDTH).bfloat16()
    if "text_config" in config:
        config["text_config"]["mtp_num_hidden_layers"] = 1
    else:
        config["num_nextn_predict_layers"] = 1


def store_in_mxfp4(weights, config):
    """A block is 32 four-bit numbers and a power of two, here 2 ** (120 - 127)."""
    unconverted = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": unconverted}
    for key in [key for key in weights if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(key).shape
        blocks = (experts, outputs, inputs // 32)
        weights[f"{key}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.full(blocks, 120, dtype=torch.uint8)


if __name__ == "__main__":
    for chosen in sys.argv[2:] or FAMILIES:
        print(save(chosen, Path(sys.argv[1], chosen)))
