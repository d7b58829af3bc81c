"""Matmul: how size, alignment and the last wave of tiles set the rate."""

from collections.abc import Iterator
from dataclasses import replace

from perfcore.costmodel.counts.matmul import (
    Tiling,
    alignment,
    gemm_cost,
    operand_bytes,
    output_bytes_per_element,
    round_up,
    with_padding,
    with_plan,
)
from perfcore.costmodel.kernels import Cost, Elementwise, Gemm, KernelCall
from perfcore.dtypes import DTYPE_BYTES, DTYPES, STORAGE_DTYPES
from perfcore.experiments.sms import SMS, partition_sizes, sm_count, why_no_partition
from perfcore.experiments.spec import (
    DTYPE,
    Case,
    Experiment,
    Param,
    Variant,
    needs_gpu,
    needs_triton,
)
from perfcore.experiments.sweeps import matmul_presets, matmul_sweep
from perfcore.findings import Finding
from perfcore.hardware.device import Device
from perfcore.kernels._thread_shapes import BLOCK_EDGE
from perfcore.kernels.plans import RULES, Plan, best_plan, why_no_plan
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
PLAN_VARIANTS = {f"cuda_{rule}": rule for rule in RULES[:-1]} | {"cuda": RULES[-1]}
# From the plainest kernel to the best, with what each adds to the one before it.
LADDER = {
    "untiled": "One thread for each result",
    "triton_pointers": "Tiles and tensor cores",
    "triton_128x128": "TMA and a persistent grid",
    "triton": "A tile chosen for the shape",
    "cuda_specialised": "Producer and consumer warps",
    "cuda_fitted": "Tiles that fill the last wave",
    "cuda_split_k": "Split-K",
    "cuda": "Overlap with the kernel before",
}
_MOST_UNTILED_FLOPS = 2**41  # about half a second on an H100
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


def plan_of(case: Case) -> Plan | None:
    if rule := PLAN_VARIANTS.get(case.variant):
        m, n, k, layout = (case.params[name] for name in ("m", "n", "k", "layout"))
        return best_plan(rule, (m, n, k), layout == "nt", sm_count(case))
    return None


def tiling(case: Case) -> Tiling:
    """Our kernel's tiles. cuBLAS's are the cost model's to assume."""
    m, n, sms = case.params["m"], case.params["n"], sm_count(case)
    if plan := plan_of(case):
        return Tiling(m, n, *plan.tile, sms)
    by_rule = matmul_tile(m, n, case.params["dtype"], sms, _capability(case))
    return Tiling(m, n, *TILE_VARIANTS.get(case.variant, by_rule[:2]), sms)


def _uses_tma(case: Case) -> bool:
    dtype = case.params["dtype"]
    return (
        case.variant.startswith(("triton", "cuda"))
        and dtype in DTYPE_BYTES
        and uses_tma(dtype, _capability(case))
    )


def _padded_operands(case: Case) -> dict[str, tuple[int, int]]:
    """Those that our kernel copies, as they lie in memory."""
    m, n, k, dtype, layout = (case.params[name] for name in ("m", "n", "k", "dtype", "layout"))
    operands = {"A": (m, k), "B": (n, k) if layout == "nt" else (k, n)} if _uses_tma(case) else {}
    return {
        name: shape
        for name, shape in operands.items()
        if shape[1] * DTYPE_BYTES[dtype] % TMA_ALIGNMENT_BYTES
    }


def _untiled_cost(plain: Cost, gemm: Gemm) -> Cost:
    kernel = gemm._replace(tile=(BLOCK_EDGE, BLOCK_EDGE), untiled=True)
    calls, copy_bytes = [replace(plain.kernels[0], kernel=kernel)], 0
    if gemm.layout == "nt":
        copy_bytes = operand_bytes(gemm.n * gemm.k, gemm.dtype)
        copy = Elementwise("strided: transposed far", gemm.n * gemm.k)
        calls.append(KernelCall("transpose B", 0, 2 * copy_bytes, kernel=copy))
    return replace(plain, kernels=tuple(calls), memory_bytes=plain.memory_bytes + copy_bytes)


def _cost(case: Case) -> Cost:
    sizes = {name: value for name, value in case.params.items() if name != SMS.name}
    plain = gemm_cost(Gemm(**sizes))
    if not (_is_ours(case) and case.device.is_gpu):
        return plain
    if case.variant == "untiled":
        return _untiled_cost(plain, Gemm(**sizes))
    tiles, padded = tiling(case), _padded_operands(case)
    if "A" in padded:
        sizes["k"] = round_up(sizes["k"], PADDED_ROW_BYTES // DTYPE_BYTES[sizes["dtype"]])
    kernel = Gemm(**sizes, tile=(tiles.tile_m, tiles.tile_n), tma=_uses_tma(case))
    cost = replace(plain, kernels=(replace(plain.kernels[0], kernel=kernel),))
    if plan := plan_of(case):
        cost = with_plan(cost, kernel, plan, tiles.sm_count)
    return with_padding(cost, padded, PADDED_ROW_BYTES)


def _unsupported(case: Case) -> str | None:
    params = case.params
    if _is_ours(case) and params["dtype"] not in DTYPE_BYTES:
        return f"our kernel has no {params['dtype']}"
    if case.variant == "untiled":
        plain = params["dtype"] in STORAGE_DTYPES
        return needs_gpu(case) or (None if plain else f"{params['dtype']} needs tensor cores")
    if case.variant in PLAN_VARIANTS:
        return needs_gpu(case) or why_no_plan(params["dtype"], case.device.capability)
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
    if case.variant == "untiled" and _cost(case).flops > _MOST_UNTILED_FLOPS:
        return (
            "the untiled kernel is too slow to time beyond about 10,000³, so it is predicted only"
        )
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
        effect = "our kernel stores its result in narrow pieces, without TMA"
    return case.finding(
        "alignment",
        "With {sizes}, rows do not start on 16-byte boundaries, and {effect}.",
        sizes=[f"{name} = {length}" for name, length in odd.items()],
        effect=effect,
    ).with_change(
        "pad {padded}", padded=[f"{name} to {round_up(length, 64)}" for name, length in odd.items()]
    )


def _diagnose(case: Case, limit: str, gap: float | None) -> Finding | None:
    if case.variant == "untiled":
        return case.finding("compute", "Each multiply-add waits for two loads of its own.")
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
        yield focus | {"variants": (*LADDER,)}
        for params in map(sweep.at, sweep.positions()):
            yield params
            if "tile" in preset:
                yield params | {"variants": (*TILE_VARIANTS,)}
    cliff = fewer_sms_preset(device)
    for size in range(cliff["start"], cliff["stop"] + 1, cliff["step"]):
        given = dict.fromkeys("mnk", size) | {SMS.name: cliff[SMS.name]}
        yield given | {"variants": ("torch", cliff["tile"], "cuda")}
    others = [{"layout": "nn"}, *({"dtype": name} for name in DTYPE.choices if name != "bf16")]
    for size in range(512, 6657, 512):
        yield from (other | dict.fromkeys("mnk", size) for other in others)
        yield from ({axis: size} for axis in "mnk")


def _formula(case: Case) -> list[str]:
    m, n, k, dtype = (case.params[name] for name in ("m", "n", "k", "dtype"))
    copies = "a transposed copy of B" if case.variant == "untiled" else "padding copies"
    each_bytes = DTYPES[dtype].bytes + DTYPES[dtype].scale_bytes
    return [
        f"FLOPs = 2·M·N·K = 2 · {m} · {n} · {k}",
        f"bytes = (M·K + K·N) · {each_bytes:g} B + M·N · {output_bytes_per_element(dtype)} B"
        + (f", plus {copies}" if len(_cost(case).kernels) > 1 else ""),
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
        Variant(
            "cuda", "Our CUDA C++ kernel for Hopper", setup_s=0.1, default=False, on_hopper=True
        ),
        Variant("triton_pointers", "Our kernel as it runs on cards without TMA", default=False),
        *(
            Variant(
                name, f"Our kernel with {m}×{n} tiles at every size", setup_s=0.03, default=False
            )
            for name, (m, n) in TILE_VARIANTS.items()
        ),
        Variant("untiled", "CUDA C++, with one thread for each result", default=False),
        *(
            Variant(name, f"Our CUDA C++ kernel, {less}", setup_s=0.1, default=False)
            for name, less in (
                ("cuda_specialised", "with the Triton kernel's four tiles"),
                ("cuda_fitted", "without split-K or dependent launch"),
                ("cuda_split_k", "without dependent launch"),
            )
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
