"""A compiled kernel's resources and listings, read with the tools that Triton ships."""

import re
import subprocess
import tempfile
from functools import lru_cache
from typing import Any

import triton

from perfcore.analysis.code.listing import Kernel
from perfcore.costmodel.occupancy import SM_LIMITS, WARP_THREADS
from perfcore.errors import first_line

_DEBUGGING = re.compile(r"^\s*(\.loc\s|\.file\s|\$L__(tmp|func)\w+:|// (begin|end) inline asm|$)")
_SASS_LINE = re.compile(r"^\s*(/\*[0-9a-f]+\*/.*;|\.L_\w+:)", re.MULTILINE)


def _output(tool: str, option: str, cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [getattr(triton.knobs.nvidia, tool).path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _without_debugging(ptx: str) -> str:
    lines = re.split(r"\.section\s+\.debug", ptx)[0].splitlines()
    return "\n".join(line for line in lines if not _DEBUGGING.match(line)) + "\n"


@lru_cache(maxsize=256)
def facts(symbol: str, ptx: str, cubin: bytes, capability: tuple[int, int]) -> dict[str, Any]:
    """The fields of a `Kernel` that its binary holds. Its shared memory is the static part."""
    found: dict[str, Any] = {"ptx": _without_debugging(ptx), "shared_bytes": 0}
    try:
        usage = _output("cuobjdump", "--dump-resource-usage", cubin).partition(f" {symbol}:")[2]
        used = {name: int(n) for name, n in re.findall(r"(\w+):(\d+)", usage.split("\n")[1])}
        # From Hopper on, a kernel's figure includes the driver's own part.
        reserved = SM_LIMITS[9, 0].reserved_bytes if capability >= (9, 0) else 0
        found["shared_bytes"] = max(0, used["SHARED"] - reserved)
        found |= {"registers": used["REG"], "spill_bytes": used["STACK"] + used["LOCAL"]}
        code = _output("nvdisasm", "--print-code", cubin).partition(f"\n.text.{symbol}:")[2]
        lines = _SASS_LINE.findall(code.partition(".section")[0])
        lines = [re.sub(r"\*/ +", "*/ ", line) for line in lines if " NOP" not in line]
        found["sass"] = "\n".join([f"// {symbol}", *lines, ""])
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        found["note"] = f"Triton's cuobjdump and nvdisasm cannot read it ({first_line(error)})."
    return found


def of_triton(binary: Any, grid: Any, origin: str, note: str = "") -> Kernel:
    about = binary.metadata
    own = facts(binary.name, binary.asm["ptx"], binary.asm["cubin"], divmod(about.target.arch, 10))
    x, y, z = (*map(int, grid), 1, 1)[:3]
    fields: dict[str, Any] = own | {
        "shared_bytes": own["shared_bytes"] + about.shared,
        "note": " ".join(filter(None, (note, own.get("note")))),
    }
    threads = about.num_warps * WARP_THREADS
    return Kernel(binary.name, origin, (x * about.num_ctas, y, z), threads, **fields)
