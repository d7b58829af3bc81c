"""CUDA C++ kernels in this folder, compiled on first use by the NVRTC that comes with torch."""

import ctypes
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from perfcore.kernels._compiles import announce

TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}  # _formats.cuh's
_FOLDER = Path(__file__).parent

Grid = int | tuple[int, int, int]


class TensorMap(NamedTuple):
    """What TMA needs to copy boxes of a tensor. Loads fill what lies past an edge with zeros.

    The last dimension is contiguous, and the start and the other strides are multiples of 16
    bytes. A box's row is at most as long as the swizzle, which is 32, 64 or 128 bytes, or 0.
    """

    tensor: torch.Tensor
    box: tuple[int, ...]
    swizzle_bytes: int = 128


@cache
def compiled(file: str, name: str, capability: tuple[int, int]) -> Any:
    from cuda.core import Program, ProgramOptions  # it needs a CUDA build of torch beside it

    announce(f"CUDA C++ {name.partition('_kernel')[0].replace('_', ' ')} kernel")
    arch = f"sm_{capability[0]}{capability[1]}" + "a" * (capability == (9, 0))  # "a" has wgmma
    options = ProgramOptions(std="c++17", arch=arch, ftz=True, include_path=str(_FOLDER))
    source = (_FOLDER / file).read_text("utf-8")
    return Program(source, "c++", options).compile("cubin", name_expressions=(name,))


@cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _call(function: str, *arguments: object) -> Any:
    status, *results = getattr(_driver(), function)(*arguments)
    if status:
        raise RuntimeError(f"CUDA error: {function} returned {status.name}")
    return results[0] if results else None


@cache
def _context(device: int) -> Any:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device))


@cache
def _function(file: str, name: str, device: int) -> Any:
    """Loaded into the current context, with leave to use all of an SM's shared memory."""
    cubin = compiled(file, name, torch.cuda.get_device_capability(device))
    module = _call("cuModuleLoadData", bytes(cubin.code))
    function = _call("cuModuleGetFunction", module, cubin.symbol_mapping[name])
    attribute = _driver().CUfunction_attribute
    static = _call("cuFuncGetAttribute", attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
    properties: Any = torch.cuda.get_device_properties(device)
    most = properties.shared_memory_per_block_optin - static
    dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _call("cuFuncSetAttribute", function, dynamic, most)
    return function


@lru_cache(maxsize=4096)
def _encoded(
    address: int,
    item_bytes: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle_bytes: int,
) -> Any:
    """The driver lists dimensions from the innermost, and leaves out the stride of that one.

    It asks for a map on a 64-byte boundary, which cuda.bindings does not give it.
    """
    room, rank = ctypes.create_string_buffer(128 + 64), len(shape)
    encoded = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 64)
    status = ctypes.CDLL(
        "libcuda.so.1"
    ).cuTensorMapEncodeTiled(
        encoded,
        (1, 2, 4).index(item_bytes),  # as unsigned integers
        rank,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * rank)(*shape[::-1]),
        (ctypes.c_uint64 * rank)(*(stride * item_bytes for stride in strides[-2::-1])),
        (ctypes.c_uint32 * rank)(*box[::-1]),
        (ctypes.c_uint32 * rank)(*[1] * rank),  # every element
        0,  # not interleaved
        (0, 32, 64, 128).index(swizzle_bytes),
        2,  # L2 fetches 128 bytes at a time
        0,  # zeros past an edge
    )
    if status:
        raise RuntimeError(f"CUDA error: TMA cannot copy {box} of {shape} with strides {strides}")
    return encoded


def _value(argument: torch.Tensor | TensorMap | float | None) -> Any:
    if isinstance(argument, TensorMap):
        x, box, swizzle_bytes = argument
        return _encoded(x.data_ptr(), x.element_size(), x.shape, x.stride(), box, swizzle_bytes)
    if isinstance(argument, torch.Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return ctypes.c_int64(argument or 0)


@lru_cache(maxsize=4096)
def _configuration(
    blocks: Grid, threads: int, shared_bytes: int, cluster: Grid, dependent: bool, stream: int
) -> Any:
    driver, attributes = _driver(), []
    if xyz(cluster) != (1, 1, 1):
        attributes.append(each := driver.CUlaunchAttribute())
        each.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = each.value.clusterDim
        size.x, size.y, size.z = xyz(cluster)
    if dependent:
        attributes.append(each := driver.CUlaunchAttribute())
        each.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        each.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = xyz(blocks)
    config.blockDimX, config.blockDimY, config.blockDimZ = xyz(threads)
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def xyz(size: Grid) -> tuple[int, int, int]:
    return (size, 1, 1) if isinstance(size, int) else size


def launch(
    file: str,
    name: str,
    blocks: Grid,
    threads: int,
    *arguments: torch.Tensor | TensorMap | float | None,
    shared_bytes: int = 0,
    cluster: Grid = 1,
    dependent: bool = False,
) -> None:
    """On torch's current device and stream.

    Tensors and None arrive as pointers, integers as `long long` and floats as `float`. A
    `dependent` kernel may start before the one ahead of it ends, so it must call
    `wait_for_previous_kernel` before it touches memory which that one uses.
    """
    device = torch.cuda.current_device()
    _call("cuCtxSetCurrent", _context(device))  # a new thread has no current context
    stream = torch._C._cuda_getCurrentRawStream(device)
    config = _configuration(blocks, threads, shared_bytes, cluster, dependent, stream)
    values = [_value(each) for each in arguments]
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    _call("cuLaunchKernelEx", config, _function(file, name, device), ctypes.addressof(addresses), 0)
