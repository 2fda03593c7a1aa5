"""Tiny models with working processors, records with pictures, and their reference.

The reference owes nothing to the trainer: the processor applies its own chat template to each conversation, and the
stock model reads that alone.
"""

import json
from importlib.util import find_spec
from pathlib import Path

import exact
import families
import numpy as np
import tiny
import torch
import transformers
from PIL import Image

from trainer import Trainer

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN = {
    "mark": "<|vision_start|><|image_pad|><|vision_end|>",
    "tokens": {
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
        "vision_start": "<|vision_start|>",
        "vision_end": "<|vision_end|>",
    },
    "images": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 16,
        "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128},
    },
}
PROCESSORS = {
    "Qwen3VLProcessor": QWEN,
    "Gemma3Processor": {
        "mark": "<start_of_image>",
        "tokens": {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        "settings": {"image_seq_length": 4},
    },
    "Gemma4Processor": {
        "mark": "<|image|>",
        "tokens": {
            "image": "<|image|>",
            "boi": "<|image>",
            "eoi": "<image|>",
            "video": "<|video|>",
            "audio": "<|audio|>",
            "boa": "<|audio>",
            "eoa": "<audio|>",
        },
        "images": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70},
    },
    "PixtralProcessor": {
        "mark": "[IMG]",
        "tokens": {"image": "[IMG]", "row_end": "[IMG_BREAK]", "picture_end": "[IMG_END]"},
        "images": {"image_processor_type": "PixtralImageProcessor", "patch_size": 14, "size": {"longest_edge": 112}},
        "settings": {"patch_size": 14, "spatial_merge_size": 2},
    },
    "Idefics3Processor": {
        "mark": "<image>",
        "tokens": {"image": "<image>", "around": "<fake_token_around_image>", "whole": "<global-img>"},
        "images": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
        },
        "settings": {"image_seq_len": 4},
    },
}
SMOLVLM = families.Family(
    "SmolVLM",
    "Idefics3ForConditionalGeneration",
    families.DENSE | {"model_type": "llama"},
    {"vision_config": families.TOWER | {"image_size": 32, "patch_size": 8}, "scale_factor": 2, "pad_token_id": 0},
    "Idefics3Processor",
)
FAMILIES = {name: family for name, family in families.FAMILIES.items() if family.processor} | {"smolvlm": SMOLVLM}
NEED_TORCHVISION = () if find_spec("torchvision") else ("mistral3",)
INSTALLED = [name for name, family in FAMILIES.items() if family.installed and name not in NEED_TORCHVISION]


def save(name, folder):
    """In fp32, with weights large enough that a wrong position or mask shows."""
    family = FAMILIES[name]
    kind = PROCESSORS[family.processor]
    folder = Path(folder)
    named = {f"{role}_token": token for role, token in kind["tokens"].items()}
    template = TEMPLATE.replace("MARK", kind["mark"])
    backend = tiny.tokenizer().backend_tokenizer
    end = "<|endoftext|>"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, pad_token=end, chat_template=template, extra_special_tokens=named
    )
    config = families.config_of(family)
    for key in [key for key in vars(config) if key.endswith(("_token_id", "_token_index"))]:
        if (role := key.rpartition("_")[0]) in named:
            setattr(config, key, tokenizer.convert_tokens_to_ids(named[role]))
        elif (getattr(config, key) or 0) >= tiny.VOCABULARY:
            setattr(config, key, families.VOCABULARY - 1)
    if name == "mistral3":
        config.vision_config.update({"image_size": 112, "patch_size": 14})
    if name.startswith("gemma4"):
        config.vision_config.position_embedding_size = 128
    torch.manual_seed(0)
    model = family.model_class(config)
    for path, parameter in model.named_parameters():
        if path.endswith(("q_proj.weight", "k_proj.weight", "mm_input_projection_weight")):
            torch.nn.init.normal_(parameter, std=0.15)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    stated = {"processor_class": family.processor}
    (folder / "preprocessor_config.json").write_text(json.dumps(kind["images"] | stated))
    (folder / "processor_config.json").write_text(json.dumps(kind.get("settings", {}) | stated))
    return str(folder)


def processor(folder):
    """Without its parts for sound and video, which need torchvision."""
    settings = json.loads(Path(folder, "processor_config.json").read_text())
    kind = getattr(transformers, settings.pop("processor_class"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    parts = dict.fromkeys(kind.get_attributes())
    parts |= {"tokenizer": tokenizer, "image_processor": transformers.AutoImageProcessor.from_pretrained(folder)}
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(**settings | parts, chat_template=tokenizer.chat_template)


def model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def draw(folder, name, size=(96, 64)):
    """Noise that depends on the name."""
    pixels = np.random.default_rng(list(name.encode())).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(Path(folder, name))
    return name


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def records(folder):
    """Pictures that repeat, that differ behind the same tokens, that come in pairs or late, and text alone."""
    wide = draw(folder, "wide.png")
    other = draw(folder, "other.png")
    tall = draw(folder, "tall.png", (64, 128))
    opening = "Look at this picture closely, and then say what it is. "
    return [
        {"messages": turns(opening + "<image>What is it?", "It is one"), "images": [wide]},
        {"messages": turns(opening + "<image>What is it?", "It is two"), "images": [other]},
        {"messages": turns("What is the sum of one and two?", "It is three")},
        {"messages": turns(opening + "<image>What is the sum?", "It is six"), "images": [wide]},
        {"messages": turns("<image> plus <image>", "four", "and <image>?", "five"), "images": [tall, wide, other]},
        {"messages": turns("Hello", "Hello", "<image>\nWhat is it?", "nine"), "images": [tall]},
    ]


def inputs(processor, folder, messages, names, prompt=False):
    conversation = []
    images = []
    for message in messages:
        parts = []
        for number, text in enumerate(message["content"].split("<image>")):
            if number:
                parts.append({"type": "image"})
                images.append(Image.open(Path(folder, names[len(images)])).convert("RGB"))
            if text:
                parts.append({"type": "text", "text": text})
        conversation.append({"role": message["role"], "content": parts})
    text = processor.apply_chat_template(conversation, add_generation_prompt=prompt)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def losses(model, processor, folder, record):
    """Of each answer's tokens, through the token that ends it."""
    messages = record["messages"]
    names = record.get("images", [])
    whole = inputs(processor, folder, messages, names).to(model.device)
    ids = whole["input_ids"][0]
    logits = model(**whole, use_cache=False).logits[0]
    found = []
    for turn in range(1, len(messages), 2):
        start = inputs(processor, folder, messages[:turn], names, prompt=True)["input_ids"].shape[1]
        end = inputs(processor, folder, messages[: turn + 1], names)["input_ids"].shape[1] - 1
        found.append(exact.cross_entropy(logits[start - 1 : end - 1], ids[start:end]))
    return torch.cat(found)


def reference(source, folder, data, towers=False):
    stock = model(source)
    own = processor(source)
    for name, parameter in stock.named_parameters():
        in_text = any(part in name for part in ("language_model", "text_model", "lm_head"))
        parameter.requires_grad_(in_text or (bool(towers) and "audio" not in name))
    loss = torch.cat([losses(stock, own, folder, record) for record in data]).mean()
    loss.backward()
    return loss.item(), exact.gradients(stock)


def answer(model, processor, folder, record, tokens):
    asked = inputs(processor, folder, record["messages"][:-1], record.get("images", []), prompt=True)
    banned = [model.config.image_token_id]
    written = model.generate(
        **asked, max_new_tokens=tokens, do_sample=False, eos_token_id=[0, 2], pad_token_id=0, suppress_tokens=banned
    )
    return processor.tokenizer.decode(written[0, asked["input_ids"].shape[1] :], skip_special_tokens=True)


def recipe(folder, source, data, **settings):
    return exact.recipe(folder, data, **{"model__name": source, "log__examples": 0} | settings)


def ready(folder, source, data, kind=Trainer, **settings):
    trainer = kind(recipe(folder, source, data, **settings))
    trainer.set_up()
    return trainer


def step(folder, source, data, **settings):
    """The step's metrics with whether it was packed, and its gradients."""
    trainer = ready(folder, source, data, **settings)
    return trainer.train_step() | {"packed": trainer.engine.network.packed}, exact.gradients(trainer.model)
