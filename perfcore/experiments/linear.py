"""A linear layer with its weights in the activations' dtype, in int8 or int4, or in fp8 or fp4."""

from perfcore import units
from perfcore.costmodel.counts.decode import linear_cost, quantized_weight_bytes
from perfcore.costmodel.counts.matmul import operand_bytes, round_up
from perfcore.costmodel.counts.quantized import (
    quantized_linear_cost,
    scaled_linear_cost,
    simple_linear_cost,
    torch_int4_cost,
)
from perfcore.costmodel.kernels import Cost, Gemm
from perfcore.dtypes import DTYPE_BYTES, DTYPES, STORAGE_DTYPES
from perfcore.experiments.cases import Result
from perfcore.experiments.readings import detail
from perfcore.experiments.results import Results, effect
from perfcore.experiments.spec import (
    DTYPE,
    Case,
    Experiment,
    Param,
    Variant,
    needs_gpu,
    needs_storage_dtype,
    needs_triton,
)
from perfcore.experiments.sweeps import doublings
from perfcore.findings import Finding
from perfcore.kernels.groups import GROUP, MOST_SINGLE_TOKENS
from perfcore.kernels.int4_plans import FEW_TOKENS, int4_plan, why_simple

INT4_SIMPLE, TORCH_INT4 = "int4_simple", "torch_int4"
BITS = {"int8": 8, "int4": 4}
_OURS = BITS | {INT4_SIMPLE: 4}
STORED_BITS = _OURS | {TORCH_INT4: 4}
SCALED = ("fp8", "fp4")
_MAX_SIZE = 2**20
_NEAR_CEILING = 1.15  # over the time at the ceilings
_MOST_UNPACKING_TOKENS = 32  # beyond, the CUDA C++ kernel spends longer on multiplying
_REUSED = "So many tokens reuse each weight that reading the weights is not the limit."


def weight_bytes(case: Case) -> int:
    n, k, dtype = case.params["n"], case.params["k"], case.params["dtype"]
    if case.variant in STORED_BITS:
        zeros_bytes = 2 * n * (k // GROUP) if case.variant == TORCH_INT4 else 0
        return quantized_weight_bytes(n, k, STORED_BITS[case.variant], GROUP, dtype) + zeros_bytes
    return operand_bytes(n * k, case.variant if case.variant in SCALED else dtype)


def _runs_cuda(case: Case) -> bool:
    return case.variant == "int4" and not why_simple(
        4, case.params["dtype"], case.device.capability
    )


def _kernel(case: Case) -> str:
    """Which of ours runs."""
    tokens, n, k, dtype = (case.params[name] for name in ("tokens", "n", "k", "dtype"))
    if not _runs_cuda(case):
        reason = case.variant == "int4" and why_simple(4, dtype, case.device.capability)
        return f"the simple one in Triton, since {reason}" if reason else "the simple one in Triton"
    tile, split = int4_plan(tokens, n, k, case.device.sm_count)
    if tile.tokens == FEW_TOKENS:
        return (
            f"CUDA C++ on mma.sync, in blocks of {tile.rows} rows whose {tile.ways} warps share K"
        )
    parts = f", with K split {split * tile.ways} ways" if split > 1 else ""
    return f"CUDA C++ on wgmma, in tiles of {tile.tokens} tokens by {tile.rows} rows{parts}"


def _cost(case: Case) -> Cost:
    tokens, n, k, dtype = (case.params[name] for name in ("tokens", "n", "k", "dtype"))
    if _runs_cuda(case):
        return quantized_linear_cost(tokens, n, k, dtype, 4, case.device.capability)
    if case.variant in _OURS:
        return simple_linear_cost(tokens, n, k, dtype, _OURS[case.variant])
    if case.variant == TORCH_INT4:
        return torch_int4_cost(tokens, n, k, weight_bytes(case))
    if case.variant in SCALED:
        return scaled_linear_cost(tokens, n, k, case.variant)
    return linear_cost(tokens, n, k, dtype, weight_bytes(case), Gemm(tokens, n, k, dtype))


def _unsupported(case: Case) -> str | None:
    if reason := needs_storage_dtype(case.params["dtype"]):
        return reason
    if case.variant in SCALED:
        multiple = DTYPES[case.variant].row_multiple
        if case.params["dtype"] == "fp32":
            return f"an {case.variant} layer takes fp16 or bf16 inputs"
        if case.params["n"] % multiple or case.params["k"] % multiple:
            return f"an {case.variant} layer needs N and K to be multiples of {multiple}"
        return case.device.lacks(case.variant)
    if case.variant == TORCH_INT4:
        if case.params["dtype"] != "bf16" or case.params["n"] % 8 or case.params["k"] % GROUP:
            return f"torch's int4 kernel takes bf16, with N a multiple of 8 and K of {GROUP}"
        return needs_gpu(case)  # a card that has bf16 can run it
    return needs_triton(case.device) if case.variant in _OURS else None


def _cannot_run(case: Case) -> str | None:
    if case.variant in SCALED:
        return f"the {case.variant} layer runs on vLLM's kernels, so it is predicted only"
    return None


def _diagnose(case: Case, limit: str, gap: float | None) -> Finding | None:
    if limit == "launch":
        return case.finding(limit, "The layer is too small to keep the memory busy.")
    tokens, said = case.params["tokens"], "The time goes into reading {weight_bytes} of weights."
    if _runs_cuda(case):
        if limit == "compute" and tokens <= _MOST_UNPACKING_TOKENS:
            said = "Unpacking its {weight_bytes} of weights takes longer than reading them."
        elif limit == "compute":
            said = _REUSED
    elif case.variant in _OURS and tokens > MOST_SINGLE_TOKENS:
        limit = "compute"
        said = (
            f"Above {MOST_SINGLE_TOKENS} tokens, its {{weight_bytes}} of weights are unpacked for "
            "the tensor cores, which takes longer than reading them."
        )
    elif case.variant in _OURS and tokens > 1:
        limit, said = "compute", "Its {weight_bytes} of weights are unpacked once for each token."
    elif case.variant == TORCH_INT4 and tokens > MOST_SINGLE_TOKENS:
        limit, said = "compute", "Every eight rows of its weights read all of the tokens again."
    elif limit == "compute":
        said = _REUSED
    elif case.variant in _OURS and gap is not None and gap > _NEAR_CEILING:
        said = "Its {weight_bytes} of weights are read so soon that unpacking begins to count."
    return case.finding(limit, said, weight_bytes=weight_bytes(case))


def _lead_lost(results: Results, variant: str) -> Finding | None:
    """The fewest tokens of the sweep at which smaller weights no longer pay."""
    full = {row.case.params["tokens"]: row for row in results.along("torch")}
    for row in results.along(variant):
        if (tokens := row.case.params["tokens"]) in full:
            origin, (own_s, full_s) = results.figures([row, full[tokens]])
            if own_s >= full_s:
                said = "{subject} first falls behind torch at {tokens:token}."
                return effect(row, "lead lost", origin, said, tokens=tokens)
    return None


def _note(row: Result) -> str:
    lines = [f"{units.size(weight_bytes(row.case))} of weights"]
    if rounding := detail("rounding_error")(row):
        lines.append(f"{units.percent(rounding)} rounding error")
    if row.case.variant == "int4" and not _runs_cuda(row.case):
        lines.append("runs the simple kernel here")
    return "  \n".join(lines)


def _formula(case: Case) -> list[str]:
    tokens, n, k, dtype = (case.params[name] for name in ("tokens", "n", "k", "dtype"))
    each, stored = f"{DTYPE_BYTES[dtype]} B", k
    if case.variant in STORED_BITS:
        stored = round_up(k, GROUP)
        scale = "a scale and a zero" if case.variant == TORCH_INT4 else "a scale"
        each = f"({STORED_BITS[case.variant]} bits + {scale} of {each} for every {GROUP})"
    converting = ""
    if case.variant in SCALED:
        each = f"{operand_bytes(16, case.variant) / 16:g} B"
        converting = f" + 2·tokens·K · {each}, to write and read the converted input"
    return [
        f"FLOPs = 2·tokens·N·K = 2 · {tokens} · {n} · {k}",
        f"weights = {n} · {stored} · {each} = {units.size(weight_bytes(case))}",
        f"bytes = weights + tokens·(N + K) · {DTYPE_BYTES[dtype]} B{converting}",
        *([f"kernel: {_kernel(case)}"] if case.variant in _OURS else []),
    ]


LINEAR = Experiment(
    name="linear",
    summary="A linear layer with full, int8, int4, fp8 or fp4 weights",
    params=(
        Param("tokens", "Tokens", 1, "Rows of the input; one when decoding one sequence", 2**16),
        Param("n", "N", 14336, "Output features", _MAX_SIZE, cpu_default=2048),
        Param("k", "K", 4096, "Input features", _MAX_SIZE, cpu_default=1024),
        DTYPE,
    ),
    variants=(
        Variant("torch", "F.linear on weights in the input's dtype: cuBLAS on a GPU"),
        Variant("int8", "Our Triton kernel on 8-bit weights"),
        Variant(
            "int4",
            "Our best kernel on 4-bit weights: CUDA C++ on Hopper, which unpacks them straight "
            "into the tensor cores' operands, and the simple one elsewhere",
        ),
        Variant(
            INT4_SIMPLE, "Our simple Triton kernel on the same weights", default=False, offered=True
        ),
        Variant(
            TORCH_INT4,
            "PyTorch's own int4 kernel, from gpt-fast",
            default=False,
            offered=True,
        ),
        *(
            Variant(name, f"vLLM's {name} layer, which converts its input too", default=False)
            for name in SCALED
        ),
    ),
    cost=_cost,
    formula=_formula,
    workload="linear:Linear",
    unsupported=_unsupported,
    cannot_run=_cannot_run,
    diagnose=_diagnose,
    size_blocks=dict.fromkeys("nk", 64),
    page="Int8 and int4",
    question="What do smaller weights buy, and up to how many tokens?",
    axes={"tokens": (doublings(1, 1024), doublings(1, 128))},
    charts=("time", "bandwidth"),
    stops={"tokens": doublings(1, 4096), "dtype": STORAGE_DTYPES},
    note=_note,
    takeaway=lambda results: [
        results.ranking(),
        *(_lead_lost(results, name) for name in STORED_BITS),
    ],
    also_recorded=lambda device: [{"n": 4096, "k": 14336}],
)
