"""Profiler: small workloads whose whole torch.profiler trace is kept."""

from perfcore.costmodel.counts.fusion import elementwise_call
from perfcore.costmodel.counts.mlp import mlp_cost
from perfcore.costmodel.kernels import Cost
from perfcore.dtypes import DTYPE_BYTES
from perfcore.experiments.attention import ATTENTION
from perfcore.experiments.fusion import FUSION
from perfcore.experiments.matmul import MATMUL
from perfcore.experiments.spec import DTYPE, Case, Experiment, Param, Variant, needs_storage_dtype

MLP_LAYERS = 4
PROFILED_CALLS = 3
_OPS = (
    "add",
    "matmul",
    "mlp_forward",
    "mlp_backward",
    "gelu",
    "gelu_eager",
    "attention",
    "attention_naive",
)


def borrowed(case: Case) -> tuple[Experiment, Case] | None:
    """The other experiment's case that an op profiles, where it is one."""
    size = case.params["size"]
    attention = {"batch": 1, "heads": 16, "seq": size, "head_dim": 64}
    cases = {
        "matmul": (MATMUL, "torch", {"m": size, "n": size, "k": size, "layout": "nn"}),
        "gelu": (FUSION, "builtin", {"elements": size * size}),
        "gelu_eager": (FUSION, "eager", {"elements": size * size}),
        "attention": (ATTENTION, "flash", attention),
        "attention_naive": (ATTENTION, "naive", attention),
    }
    if case.params["op"] not in cases:
        return None
    experiment, variant, given = cases[case.params["op"]]
    params = experiment.resolve({**given, "dtype": case.params["dtype"]}, case.device)
    return experiment, Case(params, variant, case.device)


def _cost(case: Case) -> Cost:
    if other := borrowed(case):
        return other[0].cost(other[1])
    op, size, dtype = case.params["op"], case.params["size"], case.params["dtype"]
    if op == "add":
        step = elementwise_call("add", size**2, 3, dtype)
        tensor_bytes = size**2 * DTYPE_BYTES[dtype]
        return Cost(step.flops, "fp32", (step,), 2 * tensor_bytes, tensor_bytes)
    return mlp_cost(size, size, MLP_LAYERS, dtype, backward=op == "mlp_backward")


def _formula(case: Case) -> list[str]:
    if other := borrowed(case):
        return other[0].formula(other[1])
    size = case.params["size"]
    if case.params["op"] == "add":
        return [f"FLOPs = {size}²", f"bytes = two reads and a write of {size}² elements"]
    return [f"FLOPs = 2 · {size}³ for each matmul, plus GeLU; {MLP_LAYERS} layers"]


def _unsupported(case: Case) -> str | None:
    if other := borrowed(case):
        return other[0].unsupported(other[1])
    return needs_storage_dtype(case.params["dtype"])


PROFILER = Experiment(
    name="profiler",
    summary="torch.profiler's operators, kernels and trace for a small workload",
    params=(
        Param("op", "Workload", "mlp_backward", "mlp_backward includes forward", choices=_OPS),
        Param(
            "size",
            "Size",
            2048,
            "Edge of the matrices; for attention, the sequence length (16 heads of 64)",
            32768,
            cpu_default=256,
        ),
        DTYPE,
    ),
    variants=(Variant("torch", "PyTorch, eager", setup_s=1.0),),
    cost=_cost,
    formula=_formula,
    workload="profiler:profiled",
    code=(
        "measure/profiler.py",
        *(f"workloads/{name}.py" for name in ("profiler", "matmul", "fusion", "attention")),
    ),
    unsupported=_unsupported,
    profile="trace",
    also_recorded=lambda device: [{"op": "matmul", "size": 128}],
)
