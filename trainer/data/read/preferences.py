"""Records of two answers to one prompt. Each function gives the chosen item, then the rejected one."""

from typing import Any

from trainer.data.read.answers import answered, completion, conversation, is_turns
from trainer.data.read.columns import Cells, Columns
from trainer.data.read.items import Item
from trainer.data.read.messages import Chat
from trainer.data.read.records import BadRecord, Unwanted, as_text, common_prefix_length, quote, structured

_LONGEST_WORD = 30


def read_pair(cells: Cells, columns: Columns) -> list[Item]:
    sides = [cells["chosen"], cells["rejected"]]
    if not cells.keys() & {"question", "input", "messages"} and not any(map(is_turns, sides)):
        return _after_common_prompt([as_text(side, "an answer") for side in sides])
    return _pair(cells, sides, columns)


def read_rejected(cells: Cells, columns: Columns) -> list[Item]:
    """ms-swift's: an ordinary record, whose own answer is the chosen one."""
    rejected = cells["rejected"]
    if isinstance(rejected, list) and len(rejected) == 1 and isinstance(rejected[0], str):
        rejected = rejected[0]
    if "messages" not in cells:
        return _pair(cells, [cells["answer"], rejected], columns)
    chosen = conversation(cells, cells["messages"])
    turns = structured(cells["messages"], "the list of messages")
    prompt = turns[:-1] if isinstance(turns, list) else []
    return _checked([chosen, answered(cells | {"messages": prompt}, rejected, columns, is_turns(rejected))])


def read_ranked(cells: Cells, columns: Columns) -> list[Item]:
    """PaddleNLP's: `src` and `tgt` are the turns so far, and the `response` with the higher `sort` is chosen."""
    responses = structured(cells["responses"], "the list of responses")
    ranks = structured(cells["sort"], "sort")
    two = all(isinstance(value, list) and len(value) == 2 for value in (responses, ranks))
    if not two or not all(isinstance(rank, int | float) for rank in ranks):
        raise BadRecord(f"response is {quote(responses)} and sort {quote(ranks)}. Give two texts and two numbers.")
    if ranks[0] == ranks[1]:
        raise Unwanted("both answers have the same rank")
    sides = responses if ranks[0] > ranks[1] else responses[::-1]
    if isinstance(cells["question"], list):
        earlier = cells.get("earlier") or []
        sides = [[*earlier, side] if isinstance(earlier, list) else [earlier, side] for side in sides]
    return _pair(cells, sides, columns)


def _pair(cells: Cells, sides: list[Any], columns: Columns) -> list[Item]:
    return _checked([answered(cells, side, columns, is_turns(side)) for side in sides])


def _after_common_prompt(texts: list[str]) -> list[Item]:
    """The prompt ends before the word in which the two texts part."""
    prompt = texts[0][: common_prefix_length(*texts)]
    if " " in prompt.strip() and " " in prompt[-_LONGEST_WORD:]:
        prompt = prompt[: prompt.rindex(" ")]
    if not prompt:
        raise BadRecord("chosen and rejected share no beginning that could be their prompt. Add a prompt column.")
    return [completion(prompt, text[len(prompt) :]) for text in texts]


def _checked(items: list[Item]) -> list[Item]:
    chats = [item for item in items if isinstance(item, Chat)]
    for chat in chats:
        chat.start = len(chat.messages) - 1
        if not chat.messages or chat.messages[-1]["role"] != "assistant" or chat.start in chat.untrained_turns:
            raise BadRecord("chosen and rejected must each end with an assistant's answer of weight 1. Add it.")
    if chats and (len(chats) < 2 or chats[0].messages[:-1] != chats[1].messages[:-1]):
        raise BadRecord("chosen and rejected differ before their last answer. Cut both after the first that differs.")
    return items
