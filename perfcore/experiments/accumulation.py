"""Long sums, accumulated in fp32 or in 16 bits."""

from dataclasses import replace

from perfcore import units
from perfcore.costmodel.counts.formats import FORMATS, running_sum_error, stall
from perfcore.costmodel.roofline import DTYPE_BYTES, Cost, Step
from perfcore.costmodel.terms import Rates, Term, launch_term
from perfcore.experiments.precision import ERROR
from perfcore.experiments.spec import Case, Experiment, Param, Variant, kernel_files, needs_triton
from perfcore.experiments.sweeps import doublings
from perfcore.experiments.topic import Seen, Topic

_ROW_CYCLES = 300  # assumed until it is probed


def _cost(case: Case) -> Cost:
    length, sums = case.params["length"], case.params["sums"]
    result_bytes = sums * DTYPE_BYTES[case.variant]
    step = Step("add", length * sums, 4 * length * sums + result_bytes)
    return Cost(step.flops, "fp32", (step,), 4 * length * sums, result_bytes)


def _terms(case: Case, rates: Rates) -> list[Term]:
    on_gpu, length = case.device.is_gpu, case.params["length"]
    row_s = _ROW_CYCLES / rates.clock_hz if on_gpu else rates.eager_launch_s
    # The sums that DRAM serves during one step's wait cost nothing more.
    hidden = min(row_s * rates.dram_bytes_per_s / 4, 2**18) if on_gpu else 0
    narrow = {"length": 1536, "sums": 3 * 2**12 if on_gpu else 48}
    wide = {"length": 768, "sums": 3 * 2 ** (17 if on_gpu else 10)}
    read_bytes = 4 * length * max(case.params["sums"] - hidden, 0)
    byte_s = 1 / rates.dram_bytes_per_s
    return [
        launch_term(rates),
        Term("one addition after another", "launch", length, "step", row_s, narrow),
        Term("reading the numbers", "memory", read_bytes, "byte", byte_s, wide),
    ]


def _error(case: Case) -> float:
    return running_sum_error(case.params["length"], FORMATS[case.variant])


def _takeaway(seen: Seen) -> str:
    if not (pair := seen.pair("bf16", "fp32") or seen.pair("fp16", "fp32")):
        return ""
    lead, (narrow, wide) = seen.figures(pair, _ERROR)
    name, total = pair[0].variant, pair[0].case.params["length"] // 2
    stops = stall(FORMATS[name])
    cause = f"Every addition is rounded, and from {stops:,} on the sum would stop growing."
    if total > stops:
        cause = f"The sum should reach {total:,}, but from {stops:,} on each addition rounds away."
    return (
        f"{lead}: a {name} accumulator is off by {units.percent(narrow)}, and an fp32 one by "
        f"{wide:.0e}. {cause} That is why tensor cores accumulate in fp32."
    )


_ERROR = replace(ERROR, title="Error of the sum", of_case=_error)

ACCUMULATION = Topic(
    Experiment(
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
            f"{stall(FORMATS[case.variant]):,}: error = {_error(case):.2g}",
        ],
        code=("workloads/numbers.py", *kernel_files("_running_sum")),
        unsupported=lambda case: needs_triton(case.device) if case.device.is_gpu else None,
        terms=_terms,
        readings=(_ERROR,),
    ),
    "Accumulation",
    "Why are 16-bit products summed in fp32?",
    {"length": (doublings(64, 16384), doublings(64, 8192))},
    _takeaway,
)
