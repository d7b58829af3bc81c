"""A decode step of one sequence, on this project's matrix-vector kernels."""

from dataclasses import replace

from perfcore.costmodel.kernels import Cost, Gemm, KernelCall, Matvec
from perfcore.kernels.splits import matvec_block
from perfcore.llm.model import Model

_FUSED = ("residual and norm", "activation")  # the steps that happen inside them
_GATED = "MLP up"
_ALIGNMENT = 16  # of a row's length, or Triton neither vectorises nor pipelines its loads


def takes(model: Model) -> bool:
    """Whether every matrix of a dense model in 16 bits has rows that the kernel can stream."""
    return all(
        each.inputs % _ALIGNMENT == 0
        and matvec_block(each.inputs, 2, each.name == _GATED).programs_per_sm
        for each in model.layers[0].matrices
    )


def _as_matvec(call: KernelCall) -> KernelCall:
    if not isinstance(gemm := call.kernel, Gemm):
        return call
    return replace(call, kernel=Matvec(gemm.n, gemm.k))


def fused(cost: Cost) -> Cost:
    """`cost` is the step's on cuBLAS's GEMMs."""
    return replace(cost, kernels=tuple(_as_matvec(c) for c in cost.kernels if c.name not in _FUSED))
