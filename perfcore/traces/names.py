"""Kernel names, which run to thousands of characters, and what they give away."""

import re
from functools import lru_cache

from perfcore import units

_LONGEST = 100
_SCANNED = 6000
_FUNCTOR = re.compile(r"\b\w*(?:Functor\w*|KernelImpl|_kernel_cuda|Epilogue|Ops)\b|\bcutlass_\w+")
_WRAPPER = re.compile(r"[AB]?(Un|Bin)aryFunctor")
_LAMBDA_OWNER = re.compile(r"\b(\w+)(?:<[^()]{0,200}>)?\((?:at::)?TensorIterator")
_MANGLED_PART = re.compile(r"[0-9]{1,3}")

TENSOR_CORES = re.compile(
    r"tf32|tensorop|[shi]1?6?88[14]?6?(gemm|cudnn)|nvjet|wmma|hmma|gmma", re.I
)
PLAIN_FP32 = re.compile(
    r"sgemm|scudnn|simt|ffma|f32f32_f32f32|(dgrad2?d?|wgrad)_(alg\d_)?engine<float"
    r"|Cijk_\w{4}_\w{4}_S_?B_"
)
HALF = re.compile(r"__half|bfloat16|fp16_")
UNALIGNED = re.compile(r"gemm\w*_align[12](?![0-9])")
ALIGNED = re.compile(r"nvjet|gemm\w*_align(8|16)|s1688gemm\w*_align4")
POINTWISE = re.compile(r"elementwise_kernel|reduce_kernel")
FEWER_MULTIPLIES = re.compile(r"winograd|fft", re.I)
# NCCL, RCCL, MSCCL and NVSHMEM; vLLM's, SGLang's and TensorRT-LLM's own all-reduces; DeepEP and
# other exchanges of experts' tokens; and the collectives on PyTorch's symmetric memory.
_COMMUNICATION = re.compile(
    r"nccl|rccl|msccl|shmem|cross_device_reduce|all_?reduce|all_?gather|reduce_?scatter"
    r"|all_?(to|2)_?all|deep_?ep|\b(intranode|internode(_ll)?|pplx)::|quick_?reduce|multimem"
    r"|symm(etric)?_?mem|userbuffers|c10d::.*barrier_kernel|(put|wait)_signal_kernel",
    re.I,
)


@lru_cache(maxsize=4096)
def is_communication(kernel: str) -> bool:
    """By the function's own name: a GEMM may have a reduction among its template's arguments."""
    if kernel.startswith(("triton_poi_", "triton_per_", "triton_red_", "triton_tem_")):
        return False  # Inductor names a kernel after the operators around it too
    plain = kernel[:_SCANNED].replace("(anonymous namespace)", "")
    return bool(_COMMUNICATION.search(re.split("[<(]", plain)[0]) or re.search("[nr]ccl", plain))


def _unmangled(name: str) -> str:
    """The last part of a mangled name that the profiler left as it was."""
    position, part = 3 if name.startswith("_ZN") else 2, name
    while length := _MANGLED_PART.match(name, position):
        position = length.end() + int(length[0])
        part = name[length.end() : position]
    return part if len(part) > len("Kernel") else name


@lru_cache(maxsize=4096)
def short_name(kernel: str) -> str:
    """A kernel's name without its C++ scaffolding, keeping the functor that tells it apart."""
    if kernel.startswith(("Memcpy", "Memset")):
        return kernel[:_LONGEST]
    plain = re.sub(r"^void |\(anonymous namespace\)::", "", kernel[:_SCANNED])
    plain = re.sub(r"^std::enable_if<.{0,300}?>::type ", "", plain)
    head = re.split(r"[<(]", plain, maxsplit=1)[0].split("::")[-1].strip() or plain
    if head.startswith("_Z"):
        head = _unmangled(head)
    telling = [name for name in _FUNCTOR.findall(plain) if not _WRAPPER.fullmatch(name)]
    telling += [name for name in _LAMBDA_OWNER.findall(plain) if not name.startswith("gpu_kernel")]
    if telling and telling[0].startswith("cutlass_"):
        head = telling[0]
    short = f"{head}: {telling[0]}" if telling and telling[0] != head else head
    return units.clipped(short, _LONGEST)
