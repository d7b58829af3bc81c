"""Environment variables that change a timing or a result, and what a child process does with each.

Libraries read most of them once, as they load, so they are removed before a child starts. Those
that state a quota or describe the machine are kept, and `perfcore doctor` names both kinds.
"""

import os
from fnmatch import fnmatchcase
from typing import NamedTuple

MPS_SHARE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"


class Rule(NamedTuple):
    patterns: str  # names, separated by spaces, in which * stands for any text
    effect: str  # completes "It ..."
    kept: bool = False


class Variable(NamedTuple):
    name: str
    value: str
    rule: Rule


# These match a pattern below, but only describe the installation.
_HARMLESS = ("TORCHINDUCTOR_CACHE_DIR", "NCCL_VERSION", "NCCL_HOME", "NCCL_ROOT_DIR")
# One compile at a time needs no pool of processes, which would take seconds to start.
_OWN = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}

RULES = (
    Rule("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "makes fp32 matmuls run in TF32"),
    Rule("NVIDIA_TF32_OVERRIDE", "overrides the choice between fp32 and TF32 in cuBLAS and cuDNN"),
    Rule("CUBLAS_EMULAT*", "lets cuBLAS emulate fp32 or fp64 on tensor cores"),
    Rule(
        "ONEDNN_DEFAULT_FPMATH_MODE DNNL_DEFAULT_FPMATH_MODE",
        "lets the CPU compute fp32 in a narrower type",
    ),
    Rule("CUDA_LAUNCH_BLOCKING", "makes every launch wait for its kernel"),
    Rule("CUDA_DEVICE_MAX_CONNECTIONS", "limits how far streams can overlap"),
    Rule(
        "CUDA_FORCE_PTX_JIT CUDA_FORCE_JIT CUDA_DISABLE_PTX_JIT CUDA_DISABLE_JIT",
        "changes which build of a kernel the driver runs",
    ),
    Rule(
        "PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_HIP_ALLOC_CONF",
        "changes the allocator, and so peak memory and what fits",
    ),
    Rule("PYTORCH_NO_CUDA_MEMORY_CACHING", "makes every tensor a call to cudaMalloc"),
    Rule(
        "CUBLAS_WORKSPACE_CONFIG CUBLASLT_WORKSPACE_SIZE TORCH_CUBLASLT_UNIFIED_WORKSPACE "
        "TORCH_BLAS_PREFER_* DISABLE_ADDMM_CUDA_LT TORCH_LINEAR_FLATTEN_3D PYTORCH_TUNABLEOP_*",
        "changes which GEMM kernel runs",
    ),
    Rule(
        "TORCH_CUDNN_* CUDNN_CONV_WSCAP_DBG CUDNN_ERRATA_JSON_FILE",
        "changes which convolution or attention kernel runs",
    ),
    Rule(
        "CUBLAS_LOG* CUBLASLT_LOG_* CUDNN_LOG* CUDNN_FRONTEND_LOG_* TORCH_SHOW_DISPATCH_TRACE "
        "TORCH_CUDA_SANITIZER PYTORCH_USE_CUDA_DSA TORCH_DISTRIBUTED_DEBUG",
        "logs or checks every call",
    ),
    Rule("TRITON_INTERPRET", "runs Triton kernels in Python, on the CPU"),
    Rule(
        "TRITON_DEBUG TRITON_F32_DEFAULT TRITON_DEFAULT_FP_FUSION TRITON_OVERRIDE_ARCH "
        "TRITON_KERNEL_OVERRIDE TRITON_ALWAYS_COMPILE TRITON_INSTRUMENTATION_MODE "
        "TRITON_ENABLE_ASAN DISABLE_LLVM_OPT DISABLE_PTXAS_OPT PTXAS_OPTIONS DISABLE_MMA_V*",
        "changes the code that Triton generates",
    ),
    Rule(
        "TORCHDYNAMO_* TORCH_COMPILE_* TORCHINDUCTOR_*",
        "turns torch.compile off, or changes the code that it generates",
    ),
    Rule(MPS_SHARE, "limits this job to a share of the SMs", kept=True),
    Rule("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "limits this job's GPU memory", kept=True),
    Rule("NCCL_* TORCH_NCCL_* GLOO_*", "configures the collectives for this network", kept=True),
    Rule("TRITON_PTXAS_*PATH", "chooses the assembler of Triton's kernels", kept=True),
    Rule(
        "OMP_NUM_THREADS MKL_NUM_THREADS ATEN_CPU_CAPABILITY ONEDNN_MAX_CPU_ISA "
        "TORCHINDUCTOR_VEC_ISA_OK",
        "sets the threads or instructions of timings on the CPU",
        kept=True,
    ),
    Rule(
        "LD_PRELOAD CUDA_INJECTION64_PATH",
        "loads a library that can intercept CUDA calls",
        kept=True,
    ),
)


def _rule(name: str) -> Rule | None:
    """The last that matches, so that a kept name can be an exception to a pattern before it."""
    matching = (
        r for r in reversed(RULES) if any(fnmatchcase(name, each) for each in r.patterns.split())
    )
    return None if name in _HARMLESS else next(matching, None)


def variables() -> list[Variable]:
    """Those that are set in this process."""
    settings = sorted(os.environ.items())
    return [Variable(name, value, rule) for name, value in settings if (rule := _rule(name))]


def for_child() -> dict[str, str]:
    removed = {each.name for each in variables() if not each.rule.kept}
    return {name: value for name, value in os.environ.items() if name not in removed} | _OWN
