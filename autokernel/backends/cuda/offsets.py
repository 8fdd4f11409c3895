"""Reads PTX to see whether a kernel computes element offsets in 32 bits."""

from __future__ import annotations

import re

_INSTRUCTION = re.compile(r"^\s*(?:@!?%p\d+\s+)?([a-z][\w.]*)\s+(%\w+), ([^;]*);", re.MULTILINE)
_NARROW_SCALING = re.compile(r"(mul|mad)\.lo\.[su]32|shl\.b32")
_WIDEST_ELEMENT = 16


def has_narrow_offsets(ptx: str) -> bool:
    """Whether a multiple of blockIdx is formed in 32 bits and then used as an offset. A heuristic, for a warning.

    `(size_t)row * width` is fine even when `row` is such a multiple, because the large product has 64 bits.
    """
    instructions = [(op, result, operands.split(", ")) for op, result, operands in _INSTRUCTION.findall(ptx)]
    from_block = {"%ctaid.x", "%ctaid.y", "%ctaid.z"}
    scaled: set[str] = set()
    for op, result, operands in instructions * 2:  # twice, for values that come round a loop
        if op.endswith("32") and not re.search(r"wide|64|^ld|^div|^rem|^shr|^and", op):
            if from_block.intersection(operands):
                from_block.add(result)
            factors = operands[:2] if _NARROW_SCALING.fullmatch(op) else ()
            if scaled.intersection(operands) or from_block.intersection(factors):
                scaled.add(result)
    widened = {result for op, result, operands in instructions if "64" in op and scaled.intersection(operands)}
    for op, _, operands in instructions:
        if ".wide." in op and operands[0] in scaled and operands[1].isdigit() and int(operands[1]) <= _WIDEST_ELEMENT:
            return True
        if op == "shl.b64" and operands[0] in widened and operands[1].isdigit() and int(operands[1]) <= 4:
            return True
    return False
