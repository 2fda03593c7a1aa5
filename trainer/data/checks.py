"""What must hold for a source as a whole, once it is prepared."""

from transformers import PreTrainedTokenizerBase

from trainer.data.store.samples import Samples
from trainer.data.store.tally import Tally
from trainer.errors import UserError

# Shares of a source's tokens that are the unknown token
_UNKNOWN_NOTED = 0.02
_UNKNOWN_REFUSED = 0.4


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Those that give a text its structure."""
    return [number for number in tokenizer.all_special_ids if number != tokenizer.unk_token_id]


def check_not_empty(tally: Tally) -> None:
    counts = tally.counts
    if not counts.records:
        raise UserError(f"{tally.name} has no records. Check the file.")
    if counts.records == counts.dropped + counts.skipped:
        causes = [text for text in tally.notes if text.startswith("dropped")] + tally.bad[:1]
        cure = " Raise batch.max_length." if counts.cut_tokens else ""
        use = "evaluate" if tally.evaluation else "train"
        raise UserError(f"{tally.name}: no record is left to {use} on ({'; '.join(causes)}).{cure}")


def check_tokenizer(
    tokenizer: PreTrainedTokenizerBase, embeddings: int, samples: Samples, part: int, tally: Tally
) -> None:
    """That it fits the model, and knows the source's language."""
    cure = "Check model.tokenizer"
    if tokenizer.vocab_size > embeddings:
        sizes = f"{tokenizer.vocab_size:,} tokens, but the model has {embeddings:,} embeddings"
        raise UserError(f"The tokenizer has {sizes}. {cure}: it must be the model's own.")
    # Byte-level tokenizers know all text, and lend the unknown token's name to their end token.
    if tokenizer.unk_token_id in (None, tokenizer.eos_token_id, tokenizer.bos_token_id):
        return
    unknown = samples.count([tokenizer.unk_token_id], part)
    share = unknown / max(tally.counts.tokens - samples.count(special_tokens(tokenizer), part), 1)
    problem = f"{share:.0%} of the text becomes the unknown token {tokenizer.unk_token}"
    if share > _UNKNOWN_REFUSED:
        raise UserError(f"{tally.name}: {problem}. {cure}: its language, its casing and its vocabulary file.")
    if share > _UNKNOWN_NOTED:
        tally.note(problem)
