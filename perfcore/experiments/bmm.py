"""Batched matmul: many products of one shape in a single launch."""

from perfcore.costmodel.counts.matmul import gemm_cost
from perfcore.costmodel.kernels import Cost, Gemm
from perfcore.dtypes import DTYPE_BYTES
from perfcore.experiments.matmul import MATMUL
from perfcore.experiments.spec import DTYPE, Case, Experiment, Param, Variant
from perfcore.experiments.sweeps import doublings

_MAX_SIZE = 2**16


def _cost(case: Case) -> Cost:
    return gemm_cost(Gemm(**case.params))


def _formula(case: Case) -> list[str]:
    m, n, k, dtype, batch = (case.params[name] for name in ("m", "n", "k", "dtype", "batch"))
    return [
        f"FLOPs = 2·B·M·N·K = 2 · {batch} · {m} · {n} · {k}",
        f"bytes = B·(M·K + K·N + M·N) · {DTYPE_BYTES[dtype]} B",
    ]


BMM = Experiment(
    name="bmm",
    summary="A batch of matrix products, each M×K by K×N",
    params=(
        Param("batch", "Batch", 64, "Products", _MAX_SIZE, cpu_default=4),
        Param("m", "M", 1024, "Rows of each result", _MAX_SIZE, cpu_default=256),
        Param("n", "N", 1024, "Columns of each result", _MAX_SIZE, cpu_default=256),
        Param("k", "K", 128, "The dimension that is summed over", _MAX_SIZE),
        DTYPE,
        MATMUL.param("layout"),
    ),
    variants=(Variant("torch", "torch.bmm: cuBLAS on a GPU", setup_s=0.03),),
    cost=_cost,
    formula=_formula,
    workload="matmul:BatchedMatmul",
    unsupported=lambda case: "torch.bmm has no fp8" if case.params["dtype"] == "fp8" else None,
    size_blocks=MATMUL.size_blocks,
    axes={"batch": (doublings(1, 1024, 4), ())},
)
