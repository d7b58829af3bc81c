"""The instructions of PTX and SASS that move data or use the tensor cores."""

import re
from collections import Counter

# For each kind, a pattern for its opcodes in PTX and one for those in SASS.
_KINDS = {
    "global load": (
        r"ldu?(\.\w+)*\.global|cp\.async\S*\.shared\S*\.global",
        r"(LDG|LD|LDGSTS|UTMALDG|UBLKCP\.S\.G)\b",
    ),
    "global store": (
        r"(st|atom|red)(\.\w+)*\.global|cp(\.reduce)?\.async\S*\.global\.shared",
        r"(STG|ST|ATOMG?|REDG?|UTMASTG|UTMAREDG|UBLKCP\.G\.S)\b",
    ),
    "shared load": (r"ld(\.\w+)*\.shared|ldmatrix", r"LDSM?\b"),
    "shared store": (r"(st|atom|red)(\.\w+)*\.shared|stmatrix", r"(STSM?|ATOMS)\b"),
    "local memory": (r"(ld|st)(\.\w+)*\.local", r"(LDL|STL)\b"),
    "tensor core": (r"mma\.|(wmma|wgmma|tcgen05)\.mma", r"[A-Z]+MMA\b"),
}
KINDS = tuple(_KINDS)
_OPCODES = {kind: re.compile("|".join(patterns)) for kind, patterns in _KINDS.items()}
# The opcode follows SASS's address, the brace of inline PTX, and a predicate.
_INSTRUCTION = re.compile(r"\s*(?:/\*\w+\*/)?[\s{]*(?:@\S+\s+)?([A-Za-z][\w.:]*)(?=[\s;]).*;")


def marked(listing: str) -> list[tuple[str | None, str]]:
    """Each line after its kind, which is "other" for the rest and None for no instruction."""
    lines = []
    for line in listing.splitlines():
        kind = None
        if instruction := _INSTRUCTION.match(line):
            kind = next((k for k, p in _OPCODES.items() if p.match(instruction[1])), "other")
        lines.append((kind, line))
    return lines


def counted(listing: str) -> dict[str, int]:
    """As they stand in the listing: an instruction in a loop counts once."""
    found = Counter(kind for kind, _ in marked(listing) if kind)
    return {"all": found.total()} | {kind: found[kind] for kind in KINDS}
