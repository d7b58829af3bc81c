"""Fusion: the same arithmetic as many kernels or as one."""

from perfcore.costmodel.counts.fusion import fusion_cost, whole_rows
from perfcore.costmodel.kernels import Cost
from perfcore.dtypes import DTYPE_BYTES, STORAGE_DTYPES
from perfcore.experiments.results import Results
from perfcore.experiments.spec import (
    DTYPE,
    Case,
    Experiment,
    Param,
    Takeaway,
    Variant,
    needs_storage_dtype,
    needs_triton,
)
from perfcore.experiments.sweeps import doublings
from perfcore.findings import Finding

_OPS = {"gelu": "GeLU", "sincos": "sin² + cos²", "softmax": "Softmax", "rmsnorm": "RMSNorm"}
ROW_OPS = ("softmax", "rmsnorm")
_NEAR_CEILING = 1.1  # over the time at the ceilings


def _elements(case: Case) -> int:
    if case.params["op"] not in ROW_OPS:
        return int(case.params["elements"])
    rows, width = whole_rows(case.params["elements"], case.params["width"])
    return rows * width


def _cost(case: Case) -> Cost:
    op, dtype = case.params["op"], case.params["dtype"]
    width = whole_rows(case.params["elements"], case.params["width"])[1] if op in ROW_OPS else 0
    fused = case.variant != "eager"
    return fusion_cost(op, _elements(case), dtype, fused=fused, maker=case.variant, width=width)


def _unsupported(case: Case) -> str | None:
    if reason := needs_storage_dtype(case.params["dtype"]):
        return reason
    if case.variant == "cuda" and case.params["op"] != "gelu":
        return "only GeLU has a CUDA C++ kernel"
    if case.variant == "cuda" and case.device.capability < (8, 0):
        return "the CUDA C++ kernel needs an NVIDIA GPU of compute capability 8.0"
    if case.variant == "builtin" and case.params["op"] == "sincos":
        return "PyTorch has no single operator for sin² + cos²"
    if case.variant == "triton" or (case.variant == "compiled" and case.device.is_gpu):
        return needs_triton(case.device)
    return None


def _passes(case: Case) -> int:
    return _cost(case).traffic_bytes // (_elements(case) * DTYPE_BYTES[case.params["dtype"]])


def _diagnose(case: Case, limit: str, gap: float | None) -> Finding | None:
    if case.variant == "eager":
        said = "Its {launches} operators make {passes} passes over the tensor; one kernel makes 2."
        return case.finding(limit, said, launches=_cost(case).launches, passes=_passes(case))
    if limit == "launch":
        return case.finding(limit, "The tensor is too small to keep the memory busy.")
    if gap is None or gap <= _NEAR_CEILING:
        said = "One read and one write is the least possible, so only fewer bytes help."
        return case.finding(limit, said)
    if case.params["op"] == "sincos" and gap > 1.5:
        said = "Each sin and cos takes many instructions, which here outlast the traffic."
        return case.finding("compute", said)
    said = (
        "The fewest bytes possible are moved, but at {copy_share} of the speed of a plain copy, so "
        "a better kernel could be faster."
    )
    return case.finding(limit, said, copy_share=1 / gap)


def _takeaway(results: Results) -> Takeaway:
    eager = results.focus.get("eager")
    if not (found := results.ranking()) or not eager or found.subject == "eager":
        return [found]
    said = "Eager code makes {passes} passes over the tensor in {launches} operators."
    return [found.with_detail(said, passes=_passes(eager.case), launches=eager.cost.launches)]


def _formula(case: Case) -> list[str]:
    elements = _elements(case)
    lines = [
        f"FLOPs = {_cost(case).flops // elements} operators · {elements:,} elements",
        f"bytes = {_passes(case)} passes · {elements:,} · {DTYPE_BYTES[case.params['dtype']]} B",
    ]
    if elements != case.params["elements"]:
        lines.append(f"({case.params['op']} takes whole rows, so {elements:,} of the elements)")
    return lines


FUSION = Experiment(
    name="fusion",
    summary="GeLU, sin² + cos², softmax and RMSNorm, as many kernels or as one",
    params=(
        Param("op", "Operation", "gelu", "The function", choices=(*_OPS,), choice_labels=_OPS),
        Param("elements", "Elements", 2**26, "Size of the tensor", 2**36, cpu_default=2**20),
        DTYPE,
        Param("width", "Row width", 4096, "Softmax and RMSNorm only: elements in a row", 32768),
    ),
    variants=(
        Variant("eager", "The formula written out in PyTorch operators"),
        Variant("builtin", "PyTorch's single operator"),
        Variant("compiled", "The eager formula under torch.compile", compiles=True, setup_s=2.0),
        Variant("triton", "Our fused Triton kernel"),
        Variant("cuda", "Our GeLU in CUDA C++, compiled at run time by NVRTC"),
        Variant("copy", "Not the function: one read and one write of as many bytes", default=False),
    ),
    cost=_cost,
    formula=_formula,
    workload="fusion:Fusion",
    unsupported=_unsupported,
    diagnose=_diagnose,
    profile="launches",
    page="Fusion",
    label="One kernel or many",
    question="What does it cost to run one formula as many kernels?",
    axes={"elements": (doublings(2**12, 2**28, 4), doublings(2**12, 2**24, 4))},
    charts=("bars", "time", "bandwidth"),
    stops={
        "elements": doublings(2**10, 2**30),
        "width": lambda params: doublings(32, 32768) if params["op"] in ROW_OPS else (),
        "dtype": STORAGE_DTYPES,
    },
    takeaway=_takeaway,
)
