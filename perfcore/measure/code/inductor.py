"""What torch.compile generates for a device that need not be in this machine.

Dynamo and AOTAutograd trace the call on meta tensors, and the passes that fold constants see it on
the CPU. Each graph is then moved to fake tensors on the device, and Inductor is stopped once it has
written its code. (Autograd cannot run on fake CUDA tensors in a torch that was built without CUDA.)
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _triton
from torch.utils._pytree import tree_map_only

from perfcore.analysis.code.listing import INDUCTOR, Grids, Kernel
from perfcore.costmodel.occupancy import MOST_THREADS, REGISTERS_PER_SM, SM_LIMITS, WARP_THREADS
from perfcore.hardware.device import Device
from perfcore.measure.code import binaries, launches
from perfcore.modules.meta_device import Untraceable

_SETTINGS = {  # nothing made here may be found later by a process that times
    "fx_graph_cache": False,
    "autotune_local_cache": False,
    "bundle_triton_into_fx_graph_cache": False,
    "use_static_cuda_launcher": False,
}
_CPU, _JOINT_PASSES = torch.device("cpu"), compile_fx._recursive_joint_graph_passes
_BY_TIMING = "max-autotune chooses its kernels by timing them on the card"
_AS_PROFILED = "Of the {} configurations that Inductor times, this one has the profiled grid."


class _Written(BaseException):
    """Carries the code past Inductor's handlers."""


def _stop_at_code(graph: Any) -> None:
    raise _Written(graph.codegen()[0].value, graph.constants)


@contextmanager
def _as_card(device: Device) -> Iterator[None]:
    """What Inductor asks about a GPU."""
    sm, (major, minor) = SM_LIMITS[device.capability], device.capability
    properties = SimpleNamespace(
        name=device.name,
        gcnArchName=device.name,
        major=major,
        minor=minor,
        multi_processor_count=device.sm_count,
        total_memory=device.memory_bytes,
        L2_cache_size=device.l2_bytes,
        regs_per_multiprocessor=REGISTERS_PER_SM,
        max_threads_per_multi_processor=sm.warps * WARP_THREADS,
        max_threads_per_block=MOST_THREADS,
        shared_memory_per_block_optin=sm.shared_bytes - sm.reserved_bytes,
        shared_memory_per_multiprocessor=sm.shared_bytes,
        warp_size=WARP_THREADS,
    )

    def answers(**values: object) -> dict[str, Any]:
        return {name: lambda *_, value=value, **__: value for name, value in values.items()}

    common = answers(get_device_properties=properties, current_device=0, set_device=None)
    common |= answers(is_bf16_supported=major >= 8)
    unguarded = answers(__enter__=None, __exit__=False)
    with (
        patch.multiple(torch.cuda, **common),
        patch.multiple(CudaInterface, **common, **answers(is_available=True)),
        patch.multiple(CudaInterface.Worker, **answers(get_device_properties=properties)),
        patch.multiple(torch.cuda.device, **unguarded),
        patch.multiple(torch.cuda._DeviceGuard, **unguarded),
        patch.multiple(torch._C, create=True, **answers(_cuda_getCurrentRawStream=0)),
        patch.multiple(triton_helpers, **answers(set_driver_to_gpu=None)),
        patch.object(torch._C._dynamo.guards, "_empty_strided_cuda", _empty),
    ):
        for cached in (
            _triton.has_triton,
            _triton.triton_backend,
            _triton.triton_hash_with_backend,
        ):
            cached.cache_clear()
        triton_heuristics.DeviceProperties.create.cache_clear()
        yield


def _empty(sizes: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="meta")


def _move(graph: Any, target: torch.device, inputs: Any = ()) -> Any:
    """Put the graph on `target`, and return its inputs there."""
    copies: dict[int, tuple[FakeTensor, FakeTensor]] = {}  # after the original, which keeps its id

    def moved(value: Any) -> Any:
        if isinstance(value, torch.device):
            return target
        with torch._C._DisableTorchDispatch():
            plain = _empty(value.shape, value.stride(), value.dtype)
        return copies.setdefault(id(value), (value, FakeTensor(value.fake_mode, plain, target)))[1]

    everywhere = partial(tree_map_only, (FakeTensor, torch.device), moved)
    for node in graph.graph.nodes:
        node.args, node.kwargs = everywhere(node.args), everywhere(dict(node.kwargs))
        if "val" in node.meta:
            node.meta["val"] = everywhere(node.meta["val"])
    graph.recompile()
    return everywhere(inputs)


def _joint_passes(graph: Any, **options: Any) -> Any:
    """On meta tensors they would drop the whole computation, whose result has no values."""
    _move(graph, _CPU)
    return _JOINT_PASSES(graph, **options | {"input_device": _CPU})


def _launch(tuner: Any, grids: Grids, arguments: Any) -> Kernel:
    def grid_of(setting: Any) -> Any:
        values = dict(zip(tuner.fn.arg_names, arguments, strict=False)) | setting.kwargs
        extra = tuner.inductor_meta.get("extra_launcher_args", ())
        values |= dict(zip(reversed(extra), reversed(arguments), strict=False))
        return triton_heuristics.GridExpr.from_meta(tuner.inductor_meta, setting).eval_slow(values)

    settings, ran = tuner.configs, grids.get(tuner.fn.__name__)
    matching = [setting for setting in settings if grid_of(setting) == ran]
    note = launches.TUNED.format("Inductor", len(settings)) if settings[1:] else ""
    if note and len(matching) == 1:
        settings, note = matching, _AS_PROFILED.format(len(settings))
    binary = tuner._precompile_config(settings[0]).kernel
    return binaries.of_triton(binary, grid_of(settings[0]), INDUCTOR, note)


def generate(
    call: Callable[[], object],
    device: Device,
    grids: Grids,
    on_launch: Callable[[Kernel], None],
    follow: Callable[[Callable[[], Any]], Any],
) -> str:
    """The code of each graph in `call`. A GPU's code is run through `follow`, on meta tensors."""
    texts: list[str] = []

    def kernel(compiler: Any, name: str, source: str, *_: Any, **__: Any) -> Any:
        tuner, made = getattr(PyCodeCache.load(source), name), {}

        def run(*arguments: Any, **_: Any) -> None:
            if (sizes := (*(a for a in arguments if isinstance(a, int)),)) not in made:
                made[sizes] = _launch(tuner, grids, arguments)
            on_launch(made[sizes])

        return SimpleNamespace(run=run)

    def written(graph: Any, inputs: Any, **options: Any) -> Any:
        as_traced = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        _move(as_traced, torch.device("meta"))
        inputs = _move(graph, torch.device("cuda:0") if device.is_gpu else _CPU, inputs)
        try:
            compile_fx.compile_fx_inner(graph, inputs, **options)
        except _Written as stop:
            text, constants = stop.args
        except Exception:
            if config.max_autotune or config.max_autotune_gemm:
                raise Untraceable(_BY_TIMING) from None
            raise
        else:  # it had nothing to generate
            return make_boxed_func(as_traced)
        texts.append(text)

        def run(arguments: list[Any]) -> Any:
            module: dict[str, Any] = {"__name__": "generated"}
            exec(text, module)
            module |= {name: tensor.to("meta") for name, tensor in constants.items()}
            return follow(partial(module["call"], arguments))

        run._boxed_call = True  # type: ignore[attr-defined]
        return run if device.is_gpu else make_boxed_func(as_traced)

    torch.compiler.reset()
    with (
        _as_card(device) if device.is_gpu else nullcontext(),
        config.patch(_SETTINGS),
        torch._functorch.config.patch(enable_autograd_cache=False),
        patch.object(
            compile_fx, "compile_fx", partial(compile_fx.compile_fx, inner_compile=written)
        ),
        patch.object(compile_fx, "_recursive_joint_graph_passes", _joint_passes),
        patch.object(GraphLowering, "compile_to_module", _stop_at_code),
        patch.object(AsyncCompile, "triton", kernel),
    ):
        call()
    return "\n\n".join(texts)
