"""A model's own processor: the tokens that stand for a picture, and the tensors that its tower reads."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from trainer.batch import Picture
from trainer.data.pictures.files import decoded
from trainer.data.pictures.load import load_processor
from trainer.data.read.records import BadRecord
from trainer.data.store.cache import digest_of
from trainer.errors import UserError, first_line
from trainer.recipe import ModelConfig

TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
GRID = "image_grid_thw"
_TEXT_OUTPUTS = ("input_ids", "attention_mask", *TOKEN_TYPES)


@dataclass(frozen=True)
class Expansion:
    """What the processor makes of a picture of some size."""

    text: str  # takes the place of the chat template's mark
    tokens: int  # its placeholders
    grid: tuple[int, ...]


def placeholder_of(config: PretrainedConfig) -> int | None:
    """The token whose embedding a picture's features replace. None for a model that cannot see."""
    return getattr(config, "image_token_id", None) if config.get_text_config() is not config else None


def made_up_images(count: int) -> list[Image.Image]:
    """Wide and tall in turn, since processors that tile cut those into the fewest tiles."""
    random = np.random.default_rng(0)
    shapes = ((56, 224, 3), (280, 56, 3))
    return [Image.fromarray(random.integers(0, 256, shapes[number % 2], np.uint8)) for number in range(count)]


class Processor:
    """It loads when the first picture comes, so training on text needs none of its files."""

    def __init__(
        self,
        settings: ModelConfig,
        config: PretrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        ready: Any = None,
    ) -> None:
        placeholder = placeholder_of(config)
        assert placeholder is not None
        self.placeholder = placeholder
        self.settings = settings
        self._config = config
        self.tokenizer = tokenizer
        self._ready = ready
        self._expansions: dict[tuple[int, int], Expansion] = {}
        self._types: dict[str, dict[int, int]] = {}  # for each kind of token types, the ids whose type is not 0

    @cached_property
    def stock(self) -> Any:
        """The processor of transformers. Read this before any thread does."""
        # Processors add tokens to their tokenizer, and leave it padding.
        tokenizer = copy.deepcopy(self.tokenizer)
        stock = load_processor(self.settings, self._config, tokenizer, self._ready)
        try:
            problem = self._follow(stock)
        except Exception as error:  # any processor can arrive here
            problem = first_line(error)
        if problem:
            raise UserError(
                f"The model's {type(stock).__name__} cannot be used for training ({problem}). "
                "Check model.image_processor, or choose another model."
            )
        return stock

    @property
    def mark(self) -> str:
        """What a chat template writes for a picture."""
        return str(self.stock.image_token)

    def fingerprint(self) -> str:
        """A hash of all that decides a picture's tokens."""
        stock = self.stock
        own = {name: value for name, value in vars(stock).items() if isinstance(value, str | int | float)}
        return digest_of(own, type(stock.image_processor).__name__, stock.image_processor.to_json_string())

    def expansion(self, image: Image.Image) -> Expansion:
        if image.size not in self._expansions:
            try:
                self._expansions[image.size] = self._expand(self.stock, image)
            except (ValueError, RuntimeError, ArithmeticError) as error:
                problem = f"the model's processor refuses a picture of {image.width} by {image.height} pixels"
                raise BadRecord(f"{problem} ({first_line(error)}). Crop or scale it.") from None
        return self._expansions[image.size]

    def token_types(self, input_ids: Tensor) -> dict[str, Tensor]:
        """Those that the processor gives with such ids, on the host."""
        _ = self.stock
        types = {name: torch.zeros_like(input_ids) for name in self._types}
        for name, by_id in self._types.items():
            for token, kind in by_id.items():
                types[name][input_ids == token] = kind
        return types

    def pixel_inputs(self, rows: Sequence[Sequence[Picture]]) -> dict[str, Tensor]:
        """The model's keywords for the pictures of some rows. Any thread may call this."""
        background = self.settings.image_background
        images = [[decoded(picture.read(), background=background) for picture in row] for row in rows]
        output = _call(self.stock, [self.mark * len(row) for row in rows], images)
        return {name: value for name, value in output.items() if name not in _TEXT_OUTPUTS and torch.is_tensor(value)}

    def _expand(self, stock: Any, image: Image.Image) -> Expansion:
        output = _call(stock, [stock.image_token], [[image]])
        ids = output["input_ids"][0].tolist()
        if self.placeholder not in ids:
            raise ValueError("it gives no placeholder")
        text = stock.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        grid = tuple(output[GRID][0].tolist()) if GRID in output else ()
        return Expansion(text, ids.count(self.placeholder), grid)

    def _follow(self, stock: Any) -> str | None:
        """Learns the token types, and says what keeps a text's tokens from being those of its expanded marks."""
        images = made_up_images(2)
        texts = ["Look\n", " and ", "\nWhat is it?"]
        output = _call(stock, [stock.image_token.join(texts)], [images])
        first, second = (self._expand(stock, image).text for image in images)
        ids = self.tokenizer(texts[0] + first + texts[1] + second + texts[2], add_special_tokens=False)["input_ids"]
        if output["input_ids"][0].tolist() != ids:
            return "it does more to a text than expand its pictures"
        for name in output.keys() & TOKEN_TYPES:
            pairs = set(zip(ids, output[name][0].tolist(), strict=True))
            if len(pairs) > len(set(ids)):
                return f"its {name} depend on more than the token"
            self._types[name] = {token: kind for token, kind in pairs if kind}
        for name, value in output.items():
            if name not in _TEXT_OUTPUTS and torch.is_tensor(value) and value.shape[:2] == (1, len(ids)):
                return f"it gives {name} for each token"
        return None


def _call(stock: Any, texts: list[str], images: list[list[Image.Image]]) -> Any:
    # Always with the same options, since a tokenizer cannot change them while another thread uses it.
    return stock(text=texts, images=images, add_special_tokens=False, padding=True, return_tensors="pt")
