"""Counts the barriers in a SPIR-V module's loops."""

import struct
from collections.abc import Iterator
from pathlib import Path

CONSTANT, CONTROL_BARRIER, LOOP_MERGE, LABEL, BRANCH, BRANCH_CONDITIONAL, SWITCH = 43, 224, 246, 248, 249, 250, 251
WORKGROUP = 2


def instructions(path: Path) -> Iterator[tuple[int, list[int]]]:
    words, at = [word for (word,) in struct.iter_unpack("<I", path.read_bytes())], 5
    while at < len(words):
        length = words[at] >> 16
        yield words[at] & 0xFFFF, words[at + 1 : at + length]
        at += length


def barriers_in_loop(path: Path) -> int:
    """The most barriers for the whole workgroup in any one loop, with the loops inside it."""
    constants: dict[int, int] = {}
    barriers: dict[int, int] = {}
    successors: dict[int, list[int]] = {}
    loops: list[tuple[int, int]] = []
    block = 0
    for code, operands in instructions(path):
        if code == CONSTANT:
            constants[operands[1]] = operands[2]
        elif code == LABEL:
            block = operands[0]
            barriers[block], successors[block] = 0, []
        elif code == CONTROL_BARRIER:
            barriers[block] += constants[operands[0]] == WORKGROUP
        elif code == LOOP_MERGE:
            loops.append((block, operands[0]))
        elif code in (BRANCH, BRANCH_CONDITIONAL, SWITCH):
            successors[block] = {BRANCH: operands, BRANCH_CONDITIONAL: operands[1:3], SWITCH: operands[1::2]}[code]

    def within(header: int, merge: int) -> set[int]:
        seen, coming = {merge}, [header]
        while coming:
            if (block := coming.pop()) not in seen:
                seen.add(block)
                coming += successors[block]
        return seen - {merge}

    return max((sum(barriers[block] for block in within(*loop)) for loop in loops), default=0)
