"""Long sums, accumulated in fp32 or in 16 bits."""

from dataclasses import replace

from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.formats import FORMATS, running_sum_error, stall
from perfcore.costmodel.kernels import Cost, KernelCall
from perfcore.costmodel.terms import Term, launch_term
from perfcore.dtypes import DTYPE_BYTES
from perfcore.experiments.precision import ERROR
from perfcore.experiments.results import Results, effect
from perfcore.experiments.spec import Case, Experiment, Param, Takeaway, Variant, needs_triton
from perfcore.experiments.sweeps import doublings

_ROW_CYCLES = 300  # assumed until it is probed


def _cost(case: Case) -> Cost:
    length, sums = case.params["length"], case.params["sums"]
    result_bytes = sums * DTYPE_BYTES[case.variant]
    step = KernelCall("add", length * sums, 4 * length * sums + result_bytes)
    return Cost(step.flops, "fp32", (step,), 4 * length * sums, result_bytes)


def _terms(case: Case, card: Card) -> list[Term]:
    on_gpu, length = case.device.is_gpu, case.params["length"]
    row_s = _ROW_CYCLES / card.clock_hz if on_gpu else card.eager_launch_s
    # The sums that DRAM serves during one step's wait cost nothing more.
    hidden = min(row_s * card.read_bytes_per_s / 4, 2**18) if on_gpu else 0
    narrow = {"length": 1536, "sums": 3 * 2**12 if on_gpu else 48}
    wide = {"length": 768, "sums": 3 * 2 ** (17 if on_gpu else 10)}
    sum_bytes = 4 * length + DTYPE_BYTES[case.variant]  # its numbers, and its result
    moved_bytes = sum_bytes * max(case.params["sums"] - hidden, 0)
    byte_s = 1 / card.read_bytes_per_s
    return [
        launch_term(card),
        Term("one addition after another", "launch", length, "step", row_s, narrow),
        Term("reading the numbers", "memory", moved_bytes, "byte", byte_s, wide),
    ]


def _error(case: Case) -> float:
    return running_sum_error(case.params["length"], FORMATS[case.variant])


def _takeaway(results: Results) -> Takeaway:
    if not (pair := results.pair("bf16", "fp32") or results.pair("fp16", "fp32")):
        return []
    origin, (narrow, wide) = results.figures(pair, _ERROR)
    total, stops = pair[0].case.params["length"] // 2, stall(FORMATS[pair[0].variant])
    said = "The rounding error is {narrow:.1e} in a {subject} accumulator, and {wide:.1e} in fp32."
    cause = "Every addition is rounded, and from {stops} on the sum would stop growing."
    if total > stops:
        cause = "The sum should reach {total}, but from {stops} on each addition rounds away."
    return [
        effect(pair[0], "rounding", origin, said, narrow=narrow, wide=wide)
        .with_detail(cause, total=total, stops=stops)
        .with_detail("That is why tensor cores accumulate in fp32.")
    ]


_ERROR = replace(ERROR, title="Rounding error of the sum", of_case=_error)

ACCUMULATION = Experiment(
    name="accumulation",
    summary="The error of a long sum in an fp32, fp16 or bf16 accumulator",
    params=(
        Param("length", "Length", 2048, "fp32 numbers from 0 to 1 in each sum", 2**16, low=8),
        Param("sums", "Sums", 2**16, "Taken side by side", 2**22, cpu_default=1024),
    ),
    variants=tuple(
        Variant(name, f"The running sum is rounded to {name} after each addition")
        for name in ("fp32", "fp16", "bf16")
    ),
    cost=_cost,
    formula=lambda case: [
        f"FLOPs = {case.params['length']:,} · {case.params['sums']:,}; each number is 4 B",
        f"each addition is off by up to half a step, and the sum stops at "
        f"{stall(FORMATS[case.variant]):,}: rounding error = {_error(case):.2g}",
    ],
    workload="numbers:Accumulation",
    unsupported=lambda case: needs_triton(case.device) if case.device.is_gpu else None,
    terms=_terms,
    readings=(_ERROR,),
    page="Precision",
    label="Accumulation",
    question="Why are 16-bit products summed in fp32?",
    axes={"length": (doublings(64, 16384), doublings(64, 8192))},
    takeaway=_takeaway,
)
