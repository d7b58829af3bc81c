"""What a profile knows of the kernels that come compiled, in PyTorch and NVIDIA's libraries."""

import re
from collections import Counter
from dataclasses import replace

from perfcore.analysis.code.listing import LIBRARY, Code, Kernel
from perfcore.results.types import Profile

_BLOCK = ("threads", "registers", "shared_bytes")


def kernels(profile: Profile | None) -> list[Kernel]:
    """Those of one call, without its copies. An older profile has only their grids."""
    if not (profile and profile.grids):
        return []
    blocks = profile.blocks or [[]] * len(profile.grids)
    launched = zip(profile.kernels, profile.grids, blocks, strict=False)
    counts = Counter((name, (*grid,), (*block,)) for name, grid, block in launched if grid)
    return [
        Kernel(name, LIBRARY, grid, **dict(zip(_BLOCK, block, strict=False)), launches=count)  # type: ignore[arg-type]
        for (name, grid, block), count in counts.items()
    ]


def _function(name: str) -> str:
    return re.split(r"[<(]", name.removeprefix("void "))[0]


def added_to(code: Code, seen: list[Kernel]) -> Code:
    own = {_function(kernel.name) for kernel in code.kernels}
    others = [k for k in seen if _function(k.name) not in own and not k.name.startswith("triton_")]
    return replace(code, kernels=[*code.kernels, *others]) if code.operators else code
