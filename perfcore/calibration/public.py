"""Other people's timings of cards that we cannot run on, as cases of our experiments.

docs/development.md describes the files and credits their sources. None of them is shipped.
"""

import csv
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from perfcore import files
from perfcore.costmodel.counts.matmul import operand_bytes
from perfcore.costmodel.kernels import Cost
from perfcore.experiments import registry
from perfcore.experiments.linear import SCALED
from perfcore.experiments.spec import Case
from perfcore.hardware import catalogue
from perfcore.hardware.device import Device
from perfcore.results.types import Params

_MAX_BYTES = 10**8
_WEIGHT_SETS = 6  # that the matmuls were timed over
_MANY_TOKENS = 512  # from here it hardly matters whether the weights were in L2
_LEAST_ATTENTION_S = 100e-6  # below this, or in short prompts, vLLM's other work shows
# The backend of torch's that stands nearest to each of vLLM's.
_BACKENDS = {
    "vllm_flash_attn": "flash",
    "vllm_flash_attn_fa2": "flash",
    "vllm_flashinfer_trtllmprefill": "cudnn",
}


class PublicTiming(NamedTuple):
    gpu: str
    kind: str  # a dtype, or attention
    experiment: str
    variant: str
    params: Params
    time_s: float

    @property
    def held_out(self) -> bool:
        """A third of the shapes, the same on every card, which no fit is given."""
        sizes = [size for size in self.params.values() if isinstance(size, int)]
        return zlib.crc32(str(sizes).encode()) % 3 == 0

    def cost(self, device: Device) -> Cost:
        return registry.find(self.experiment).cost(Case(self.params, self.variant, device))


def _timing(row: dict[str, str], kind: str, name: str, variant: str, given: Params) -> PublicTiming:
    params = registry.find(name).resolve(given, catalogue.by_key(row["gpu"]).as_device())
    return PublicTiming(row["gpu"], kind, name, variant, params, float(row["time_s"]))


def _rows(path: Path) -> Iterator[dict[str, str]]:
    return csv.DictReader(files.read_text(path, _MAX_BYTES).splitlines())


def matmuls(folder: Path) -> Iterator[PublicTiming]:
    """Less those with few tokens whose weights stayed in L2, as a real model's do not."""
    for row in _rows(folder / "matmul.csv"):
        (m, n, k), dtype = (int(row[size]) for size in "mnk"), row["dtype"]
        l2_bytes = catalogue.by_key(row["gpu"]).l2_bytes or 0
        if m < _MANY_TOKENS and _WEIGHT_SETS * operand_bytes(n * k, dtype) <= l2_bytes:
            continue
        if dtype in SCALED:
            yield _timing(row, dtype, "linear", dtype, {"tokens": m, "n": n, "k": k})
        else:
            yield _timing(row, dtype, "matmul", "torch", {"m": m, "n": n, "k": k, "dtype": dtype})


def prefills(folder: Path) -> Iterator[PublicTiming]:
    for row in _rows(folder / "attention-prefill.csv"):
        backend, long = _BACKENDS.get(row["kernel"]), float(row["time_s"]) >= _LEAST_ATTENTION_S
        if backend and long and row["head_dim"] in ("64", "128") and int(row["tokens"]) >= 1024:
            given: Params = {name: row[name] for name in ("batch", "heads", "kv_heads", "head_dim")}
            given |= {"seq": row["tokens"], "causal": True}
            yield _timing(row, "attention", "attention", backend, given)


def read_bytes_per_s(folder: Path, gpu: str) -> list[float]:
    """The rates at which decode attention read the caches that are too large for any L2."""
    rates = []
    for row in _rows(folder / "attention-decode.csv"):
        sizes = (int(row[name]) for name in ("batch", "kv_heads", "head_dim", "tokens"))
        if row["gpu"] == gpu and (cache_bytes := 4 * math.prod(sizes)) > 5e8:
            rates.append(cache_bytes / float(row["time_s"]))
    return rates
