"""Matmul: how size, alignment and the last wave of tiles set the rate."""

from collections.abc import Iterator
from dataclasses import replace

from perfcore.costmodel.counts.matmul import (
    Tiling,
    alignment,
    gemm_cost,
    output_bytes_per_element,
    round_up,
    with_padding,
)
from perfcore.costmodel.kernels import Cost, Gemm
from perfcore.dtypes import DTYPE_BYTES, DTYPES
from perfcore.experiments.sms import SMS, partition_sizes, sm_count, why_no_partition
from perfcore.experiments.spec import (
    DTYPE,
    Case,
    Experiment,
    Param,
    Variant,
    needs_triton,
)
from perfcore.experiments.sweeps import matmul_presets, matmul_sweep
from perfcore.findings import Finding
from perfcore.hardware.device import Device
from perfcore.kernels.tiles import (
    PADDED_ROW_BYTES,
    TILE_SPEEDS,
    TMA_ALIGNMENT_BYTES,
    WITHOUT_TMA,
    matmul_tile,
    uses_tma,
    why_no_tile,
)
from perfcore.results.types import Params

TILE_VARIANTS = {f"triton_{m}x{n}": (m, n) for m, n in TILE_SPEEDS}
_MAX_SIZE = 2**20
_NOTABLE_GAP = 1.15  # over the time at the ceilings, above which a cause is worth naming


def _row_lengths(params: Params) -> dict[str, tuple[int, float]]:
    """The sizes that are the length of a row in memory, with their bytes per element.

    M is never one, so it cannot misalign a load.
    """
    dtype = params["dtype"]
    return {
        "N": (params["n"], output_bytes_per_element(dtype)),
        "K": (params["k"], DTYPES[dtype].bytes),
    }


def row_alignment(params: Params) -> int:
    """The largest power of two, in elements, that divides every row length."""
    return alignment(*(length for length, _ in _row_lengths(params).values()))


def _is_ours(case: Case) -> bool:
    return case.variant != "torch"


def _capability(case: Case) -> tuple[int, int]:
    return WITHOUT_TMA if case.variant == "triton_pointers" else case.device.capability


def tiling(case: Case) -> Tiling:
    """Our kernel's tiles. cuBLAS's are the cost model's to assume."""
    m, n, sms = case.params["m"], case.params["n"], sm_count(case)
    by_rule = matmul_tile(m, n, case.params["dtype"], sms, _capability(case))
    return Tiling(m, n, *TILE_VARIANTS.get(case.variant, by_rule[:2]), sms)


def _uses_tma(case: Case) -> bool:
    dtype = case.params["dtype"]
    return _is_ours(case) and dtype in DTYPE_BYTES and uses_tma(dtype, _capability(case))


def _padded_operands(case: Case) -> dict[str, tuple[int, int]]:
    """Those that our kernel copies, as they lie in memory."""
    m, n, k, dtype, layout = (case.params[name] for name in ("m", "n", "k", "dtype", "layout"))
    operands = {"A": (m, k), "B": (n, k) if layout == "nt" else (k, n)} if _uses_tma(case) else {}
    return {
        name: shape
        for name, shape in operands.items()
        if shape[1] * DTYPE_BYTES[dtype] % TMA_ALIGNMENT_BYTES
    }


def _cost(case: Case) -> Cost:
    sizes = {name: value for name, value in case.params.items() if name != SMS.name}
    plain = gemm_cost(Gemm(**sizes))
    if not (_is_ours(case) and case.device.is_gpu):
        return plain
    tiles, padded = tiling(case), _padded_operands(case)
    if "A" in padded:
        sizes["k"] = round_up(sizes["k"], PADDED_ROW_BYTES // DTYPE_BYTES[sizes["dtype"]])
    kernel = Gemm(**sizes, tile=(tiles.tile_m, tiles.tile_n), tma=_uses_tma(case))
    cost = replace(plain, kernels=(replace(plain.kernels[0], kernel=kernel),))
    return with_padding(cost, padded, PADDED_ROW_BYTES)


def _unsupported(case: Case) -> str | None:
    params = case.params
    if _is_ours(case) and params["dtype"] not in DTYPE_BYTES:
        return f"our kernel has no {params['dtype']}"
    if shape := TILE_VARIANTS.get(case.variant):
        return needs_triton(case.device) or why_no_tile(shape, params["dtype"])
    if _is_ours(case):
        return needs_triton(case.device)
    if params["dtype"] in ("fp8", "fp4") and params["layout"] != "nt":
        return f"cuBLAS multiplies {params['dtype']} only in layout nt"
    multiple = DTYPES[params["dtype"]].row_multiple
    if params["n"] % multiple or params["k"] % multiple:
        return f"cuBLAS multiplies {params['dtype']} only when N and K are multiples of {multiple}"
    return None


def _cannot_run(case: Case) -> str | None:
    if case.params["dtype"] in DTYPE_BYTES:
        return why_no_partition(case)
    return "torch cannot cast to fp4, so no operands can be made or checked: it is predicted only"


def _misalignment(case: Case) -> Finding | None:
    odd = {
        name: length
        for name, (length, element_bytes) in _row_lengths(case.params).items()
        if length * element_bytes % TMA_ALIGNMENT_BYTES
    }
    if not odd or case.params["dtype"] == "fp32":  # fp32 uses no tensor cores to fall off
        return None
    effect = "loads fall back to narrow ones"
    if _padded_operands(case):
        effect = "our kernel first copies its operands into padded rows"
    elif _uses_tma(case):
        effect = "our kernel stores its result one element at a time"
    return case.finding(
        "alignment",
        "With {sizes}, rows do not start on 16-byte boundaries, and {effect}.",
        sizes=[f"{name} = {length}" for name, length in odd.items()],
        effect=effect,
    ).with_change(
        "pad {padded}", padded=[f"{name} to {round_up(length, 64)}" for name, length in odd.items()]
    )


def _diagnose(case: Case, limit: str, gap: float | None) -> Finding | None:
    if limit == "launch":
        return case.finding(limit).with_change("batch several such products into one call")
    slow = gap is None or gap > _NOTABLE_GAP or _uses_tma(case)
    if case.device.is_gpu and slow and (finding := _misalignment(case)):
        return finding
    if limit == "memory":
        smallest = min("mnk", key=case.params.__getitem__).upper()
        said = "A larger {smallest} reuses each loaded element more often."
        return case.finding(limit, said, smallest=smallest)
    if case.device.is_gpu and case.params["dtype"] == "fp32":
        return case.finding(limit, "fp32 leaves the tensor cores idle; tf32 and bf16 use them.")
    return None


def fewer_sms_preset(device: Device) -> Params:
    """The A100's cliff on any card: 1792 is 98 tiles, and the next aligned size is 120."""
    sms = max((size for size in partition_sizes(device) if size <= 108), default=device.sm_count)
    sweep = {"axis": "square", "size": 1856, "start": 1024, "stop": 3072, "step": 64}
    return sweep | {"tile": "triton_128x256", "aligned": True, SMS.name: sms}


def _also_recorded(device: Device) -> Iterator[Params]:
    """The page's presets, and a coarse sweep for each other layout, dtype and axis."""
    for preset in matmul_presets(on_gpu=True).values():
        focus = {name: preset.get(name) or preset["size"] for name in "mnk"}
        sweep = matmul_sweep(focus, *(preset[key] for key in ("axis", "start", "stop", "step")))
        yield focus | {"profile": True}  # which names the kernel that ran
        for params in map(sweep.at, sweep.positions()):
            yield params
            if "tile" in preset:
                yield params | {"variants": (*TILE_VARIANTS,)}
    cliff = fewer_sms_preset(device)
    for size in range(cliff["start"], cliff["stop"] + 1, cliff["step"]):
        given = dict.fromkeys("mnk", size) | {SMS.name: cliff[SMS.name]}
        yield given | {"variants": ("torch", cliff["tile"])}
    others = [{"layout": "nn"}, *({"dtype": name} for name in DTYPE.choices if name != "bf16")]
    for size in range(512, 6657, 512):
        yield from (other | dict.fromkeys("mnk", size) for other in others)
        yield from ({axis: size} for axis in "mnk")


def _formula(case: Case) -> list[str]:
    m, n, k, dtype = (case.params[name] for name in ("m", "n", "k", "dtype"))
    each_bytes = DTYPES[dtype].bytes + DTYPES[dtype].scale_bytes
    return [
        f"FLOPs = 2·M·N·K = 2 · {m} · {n} · {k}",
        f"bytes = (M·K + K·N) · {each_bytes:g} B + M·N · {output_bytes_per_element(dtype)} B"
        + (", plus padding copies" if len(_cost(case).kernels) > 1 else ""),
    ]


MATMUL = Experiment(
    name="matmul",
    summary="A matrix product, M×K by K×N",
    params=(
        Param("m", "M", 4096, "Rows of the result", _MAX_SIZE, cpu_default=512),
        Param("n", "N", 4096, "Columns of the result", _MAX_SIZE, cpu_default=512),
        Param("k", "K", 4096, "The dimension that is summed over", _MAX_SIZE, cpu_default=512),
        replace(DTYPE, choices=(*DTYPES,)),
        Param(
            "layout",
            "Layout",
            "nt",
            "nt is x @ w.T, as in a linear layer; nn is a @ b",
            choices=("nt", "nn"),
        ),
        SMS,
    ),
    variants=(
        Variant("torch", "torch.mm: cuBLAS on a GPU", setup_s=0.03),
        Variant("triton", "Our tiled Triton kernel", setup_s=0.03),
        Variant("triton_pointers", "Our kernel as it runs on cards without TMA", default=False),
        *(
            Variant(
                name, f"Our kernel with {m}×{n} tiles at every size", setup_s=0.03, default=False
            )
            for name, (m, n) in TILE_VARIANTS.items()
        ),
    ),
    cost=_cost,
    formula=_formula,
    workload="matmul:Matmul",
    unsupported=_unsupported,
    cannot_run=_cannot_run,
    sm_count=sm_count,
    diagnose=_diagnose,
    size_blocks=dict.fromkeys("mnk", 64),
    also_recorded=_also_recorded,
)
