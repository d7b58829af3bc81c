"""Random cases of each kind, as calibration and the accuracy check draw them."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from random import Random

from perfcore.dtypes import DTYPE_BYTES, DTYPES
from perfcore.experiments import registry
from perfcore.hardware.device import Device
from perfcore.results.types import Params, Point

Mix = Callable[[Random], Params]

# Hidden and MLP widths of published language models.
_WIDTHS = (
    768,
    1024,
    1536,
    2048,
    2560,
    3072,
    3584,
    4096,
    5120,
    7168,
    8192,
    11008,
    12288,
    14336,
    18944,
)


def size(rng: Random, low: int, high: int, multiple: int = 1) -> int:
    """Evenly spread on a log scale."""
    return max(1, round(low * (high / low) ** rng.random() / multiple)) * multiple


def llm(rng: Random) -> Params:
    """A linear layer, from one token to 8192."""
    return {"m": 2 ** rng.randint(0, 13), "n": rng.choice(_WIDTHS), "k": rng.choice(_WIDTHS)}


def aligned(rng: Random) -> Params:
    return {name: size(rng, 128, 16384, rng.choice((8, 8, 16, 64, 128))) for name in "mnk"}


def ragged(rng: Random) -> Params:
    return {name: size(rng, 128, 8192, rng.choice((1, 2, 4))) for name in "mnk"}


def products(rng: Random, dtype: str, layout: str) -> Params:
    """Two llm shapes and two aligned ones to each ragged one."""
    while True:
        shape = rng.choice((llm, llm, aligned, aligned, ragged))(rng)
        # cuBLAS refuses some shapes, and a large fp32 one would take most of the time.
        refused = math.gcd(shape["n"], shape["k"]) % DTYPES[dtype].row_multiple
        if not refused and (dtype != "fp32" or math.prod(shape.values()) < 1e11):
            return shape | {"dtype": dtype, "layout": layout}


def other_products(rng: Random) -> Params:
    """Any dtype and layout but bf16 in nt."""
    pairs = [(dtype, layout) for dtype in ("fp16", "tf32", "fp32") for layout in ("nt", "nn")]
    return products(rng, *rng.choice([*pairs, ("bf16", "nn"), ("fp8", "nt")]))


def batches(rng: Random) -> Params:
    shape = {name: size(rng, 32, 2048, rng.choice((8, 32, 64))) for name in "mnk"}
    return shape | {"batch": size(rng, 2, 256), "layout": rng.choice(("nt", "nn"))}


def pointwise(rng: Random) -> Params:
    elements = 2 ** rng.randint(10, 30) if rng.random() < 0.5 else size(rng, 2**10, 2**30, 128)
    op, dtype = rng.choice(("gelu", "sincos", "softmax", "rmsnorm")), rng.choice(("bf16", "fp32"))
    return {"op": op, "elements": elements, "dtype": dtype}


def _heads(rng: Random) -> Params:
    heads = rng.choice((8, 12, 16, 24, 32, 40, 64))
    return {
        "heads": heads,
        "kv_heads": heads // rng.choice((1, 1, 4)),
        "head_dim": rng.choice((64, 128)),
    }


def attention(rng: Random, direction: str) -> Params:
    """From 256 to 32k tokens a batch, in sequences of 256 to 16k."""
    seq = size(rng, 256, 16384, rng.choice((1, 128, 256)))
    shape = {"seq": seq, "batch": size(rng, 1, min(32, 32768 // seq)), **_heads(rng)}
    return shape | {"causal": rng.random() < 0.5, "direction": direction}


def decode(rng: Random) -> Params:
    """Up to 512k cached tokens a batch."""
    context = size(rng, 512, 65536, rng.choice((1, 256, 512)))
    heads = rng.choice((16, 32, 32, 64))
    shape = {
        "heads": heads,
        "kv_heads": rng.choice((4, 8, 8)),
        "head_dim": rng.choice((64, 128, 128)),
    }
    return shape | {"context": context, "batch": size(rng, 1, min(128, 2**19 // context))}


_OTHER_DTYPES = [dtype for dtype in DTYPE_BYTES if dtype != "bf16"]
_MATMULS: list[tuple[Mix, int]] = [(llm, 45), (aligned, 45), (ragged, 45)]
_MATMULS += [(partial(products, dtype=dtype, layout="nt"), 8) for dtype in _OTHER_DTYPES]


def _probes() -> Iterator[tuple[str, Params, tuple[str, ...]]]:
    rng = Random("calibration")
    for mix, count in _MATMULS:
        yield from (("matmul", mix(rng), ("torch",)) for _ in range(count))
    for dtype in _OTHER_DTYPES:  # one that is large enough to show the rate
        side = {"fp32": 3072, "fp8": 8192}.get(dtype, 6144)
        yield "matmul", dict.fromkeys("mnk", side) | {"dtype": dtype}, ("torch",)
    for power in range(10, 29, 2):  # 3 · 2ⁿ, so that users' usual sizes stay unseen
        yield "fusion", {"elements": 3 * 2**power}, ("eager", "builtin", "copy")
        yield "fusion", {"op": "softmax", "elements": 3 * 2 ** max(power, 12)}, ("builtin",)
    # One head size and no mask, so that Triton compiles four kernels at most.
    backends = ("flash", "cudnn", "triton")
    for batch, seq in ((10, 896), (3, 2304), (1, 5376), (2, 3328)):
        shape = {"batch": batch, "heads": 20, "seq": seq}
        yield "attention", shape, backends
        if seq < 3000:
            yield "attention", shape | {"direction": "backward"}, backends


def probe_points(device: Device) -> list[Point]:
    """What calibration measures."""
    return [
        Point(name, registry.find(name).resolve(given, device), variants)
        for name, given, variants in _probes()
    ]
