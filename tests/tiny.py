"""A tokenizer and random models small enough to build in every test."""

import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 320
TEXT = "Hello user assistant system What is the sum of one two three four five six seven eight nine and It is plus"


@functools.cache
def _trained():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learn = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([TEXT, "Hello", "Hello"], learn)
    return bpe.to_str()


def tokenizer(template=CHATML):
    """Byte-level, with the pad token equal to the end token, and turns that end on another one."""
    end = "<|endoftext|>"
    backend = Tokenizer.from_str(_trained())
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, pad_token=end, chat_template=template)


def model(kind="llama", auto=AutoModelForCausalLM, **changes):
    fields = dict(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        initializer_range=0.1,
        pad_token_id=None,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    return auto.from_config(AutoConfig.for_model(kind, **(fields | changes)))


def save(folder, kind="llama", template=CHATML, **changes):
    model(kind, **changes).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)
