"""Matmul: how size, alignment and the last wave of tiles set the rate."""

from perfcore.analytic.matmul import (
    Tiling,
    alignment,
    matmul_cost,
    output_bytes_per_element,
    padded_matmul_cost,
    round_up,
)
from perfcore.analytic.roofline import DTYPE_BYTES, Cost
from perfcore.experiments.spec import (
    DTYPE,
    Case,
    Experiment,
    Finding,
    Param,
    Variant,
    needs_triton,
)
from perfcore.kernels.tiles import TMA_ALIGNMENT_BYTES, matmul_tile, uses_tma
from perfcore.results.types import Params

_MAX_SIZE = 2**20
_ASSUMED_TILE = (256, 128)  # cuBLAS chooses its own; this is its usual one for large products
_NOTABLE_GAP = 1.15  # measured over predicted, above which a cause is worth naming
_POOR_UTILISATION = 0.85


def _row_lengths(params: Params) -> dict[str, tuple[int, int]]:
    """The sizes that are the length of a row in memory, with their bytes per element.

    M is never one, so it cannot misalign a load.
    """
    dtype = params["dtype"]
    return {
        "N": (params["n"], output_bytes_per_element(dtype)),
        "K": (params["k"], DTYPE_BYTES[dtype]),
    }


def row_alignment(params: Params) -> int:
    """The largest power of two, in elements, that divides every row length."""
    return alignment(*(length for length, _ in _row_lengths(params).values()))


def tiling(case: Case) -> Tiling:
    """The Triton kernel's real tiles, or the assumed ones for torch."""
    params, device = case.params, case.device
    tile = _ASSUMED_TILE
    if case.variant == "triton":
        tile = matmul_tile(
            params["m"], params["n"], params["dtype"], device.sm_count, device.capability
        )[:2]
    return Tiling(params["m"], params["n"], *tile, device.sm_count)


def _pads(case: Case) -> bool:
    return case.variant == "triton" and uses_tma(case.params["dtype"], case.device.capability)


def _cost(case: Case) -> Cost:
    m, n, k, dtype, layout = (case.params[name] for name in ("m", "n", "k", "dtype", "layout"))
    if _pads(case):
        return padded_matmul_cost(m, n, k, dtype, layout, TMA_ALIGNMENT_BYTES)
    return matmul_cost(m, n, k, dtype)


def _unsupported(case: Case) -> str | None:
    params = case.params
    if case.variant == "triton":
        return needs_triton(case.device)
    if params["dtype"] == "fp8" and params["layout"] != "nt":
        return "cuBLAS multiplies fp8 only in layout nt"
    if params["dtype"] == "fp8" and row_alignment(params) < 16:
        return "cuBLAS multiplies fp8 only when N and K are multiples of 16"
    return None


def _misalignment(case: Case) -> Finding | None:
    odd = {
        name: length
        for name, (length, element_bytes) in _row_lengths(case.params).items()
        if length * element_bytes % TMA_ALIGNMENT_BYTES
    }
    if not odd or case.params["dtype"] == "fp32":  # fp32 uses no tensor cores to fall off
        return None
    sizes = " and ".join(f"{name} = {length}" for name, length in odd.items())
    padded = " and ".join(f"{name} to {round_up(length, 64)}" for name, length in odd.items())
    effect = (
        "our kernel first copies them into padded buffers"
        if _pads(case)
        else "the kernel falls back to narrow loads"
    )
    return Finding(
        "alignment",
        f"With {sizes}, rows do not start on 16-byte boundaries and {effect}. Pad {padded}.",
    )


def _partial_wave(case: Case, gap: float | None) -> Finding | None:
    tiles = tiling(case)
    if tiles.utilisation >= _POOR_UTILISATION:
        return None
    if case.variant == "torch" and gap is not None and 1 / gap > tiles.utilisation:
        return Finding(
            "compute",
            f"Tiles of {tiles.tile_m}×{tiles.tile_n} would use only {tiles.utilisation:.0%} of SM "
            "time, so at this rate cuBLAS has chosen others, which are less efficient.",
        )
    whose = "Our kernel's" if case.variant == "triton" else "Assuming cuBLAS's usual tile, the"
    return Finding(
        "partial wave",
        f"{whose} {tiles.tiles} tiles of {tiles.tile_m}×{tiles.tile_n} leave "
        f"{tiles.sm_count - tiles.last_wave_tiles} of {tiles.sm_count} SMs idle in the last wave, "
        f"so {tiles.utilisation:.0%} of SM time is useful. Choose a size just below a wave "
        "boundary.",
    )


def _diagnose(case: Case, limit: str, gap: float | None) -> Finding | None:
    if limit == "launch":
        return Finding(limit, "Batch several such products into one call.")
    if case.device.is_gpu:
        slow = gap is None or gap > _NOTABLE_GAP
        if (slow or _pads(case)) and (finding := _misalignment(case)):
            return finding
        if slow and limit == "compute" and (finding := _partial_wave(case, gap)):
            return finding
    if limit == "memory":
        smallest = min("mnk", key=case.params.__getitem__).upper()
        return Finding(limit, f"A larger {smallest} reuses each loaded element more often.")
    if case.device.is_gpu and case.params["dtype"] == "fp32":
        return Finding(limit, "fp32 leaves the tensor cores idle; tf32 and bf16 use them.")
    return None


def _formula(case: Case) -> list[str]:
    m, n, k, dtype = (case.params[name] for name in ("m", "n", "k", "dtype"))
    return [
        f"FLOPs = 2·M·N·K = 2 · {m} · {n} · {k}",
        f"bytes = (M·K + K·N) · {DTYPE_BYTES[dtype]} B + M·N · {output_bytes_per_element(dtype)} B"
        + (", plus padding copies" if len(_cost(case).steps) > 1 else ""),
    ]


MATMUL = Experiment(
    name="matmul",
    summary="A matrix product, M×K by K×N",
    params=(
        Param("m", "M", 4096, "Rows of the result", _MAX_SIZE, cpu_default=512),
        Param("n", "N", 4096, "Columns of the result", _MAX_SIZE, cpu_default=512),
        Param("k", "K", 4096, "The dimension that is summed over", _MAX_SIZE, cpu_default=512),
        DTYPE,
        Param(
            "layout",
            "Layout",
            "nt",
            "nt is x @ w.T, as in a linear layer; nn is a @ b",
            choices=("nt", "nn"),
        ),
    ),
    variants=(
        Variant("torch", "torch.mm: cuBLAS on a GPU", setup_s=0.03),
        Variant("triton", "Our tiled Triton kernel", compiles=True, setup_s=0.03),
    ),
    cost=_cost,
    formula=_formula,
    code=("workloads/matmul.py", "kernels/matmul.py", "kernels/tiles.py"),
    unsupported=_unsupported,
    diagnose=_diagnose,
)
