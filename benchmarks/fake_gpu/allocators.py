"""What torch's allocators reserve, where that is more than the tensors hold."""

from collections import Counter
from dataclasses import dataclass

MIB = 2**20


def rounded(size: int, step: int) -> int:
    return size + -size % step


@dataclass(eq=False)
class Block:
    size: int
    small: bool
    segment: list["Block"]  # its neighbours in address order, and itself
    free: bool = True


class Pool:
    """The caching allocator's rules: best fit, split blocks, and segments that are never joined or given back."""

    def __init__(self) -> None:
        self.reserved = 0
        self._free: list[Block] = []

    def take(self, size: int) -> Block:
        small = size <= MIB
        fitting = (block for block in self._free if block.small == small and block.size >= size)
        block = min(fitting, key=lambda block: block.size, default=None) or self._new_segment(size, small)
        self._free.remove(block)
        block.free = False
        if block.size - size > (0 if small else MIB):
            rest = Block(block.size - size, small, block.segment)
            block.segment.insert(block.segment.index(block) + 1, rest)
            block.size = size
            self._free.append(rest)
        return block

    def give_back(self, block: Block) -> None:
        index = block.segment.index(block)
        for neighbour in block.segment[max(index - 1, 0) : index + 2]:
            if neighbour.free:
                block.size += neighbour.size
                block.segment.remove(neighbour)
                self._free.remove(neighbour)
        block.free = True
        self._free.append(block)

    def _new_segment(self, size: int, small: bool) -> Block:
        block = Block(20 * MIB if MIB < size < 10 * MIB else rounded(size, 2 * MIB), small, [])
        block.segment.append(block)
        self._free.append(block)
        self.reserved += block.size
        return block


class Pinned:
    """Pinned host memory comes in powers of two, and a freed block serves only its own size."""

    def __init__(self) -> None:
        self.reserved = 0
        self._free: Counter[int] = Counter()

    def take(self, size: int) -> int:
        block = 1 << (size - 1).bit_length()
        if self._free[block]:
            self._free[block] -= 1
        else:
            self.reserved += block
        return block

    def give_back(self, block: int) -> None:
        self._free[block] += 1
