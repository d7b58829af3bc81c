"""The workload behind each experiment."""

from collections.abc import Callable

from perfcore.experiments.profiler import borrowed
from perfcore.experiments.registry import PluginName, find
from perfcore.experiments.spec import Case
from perfcore.plugins import loading
from perfcore.workloads import layers, memory, numbers, threads, transfers
from perfcore.workloads.attention import Attention
from perfcore.workloads.base import Workload
from perfcore.workloads.ceilings import ceiling_probe
from perfcore.workloads.decode import DecodeAttention
from perfcore.workloads.fusion import Fusion
from perfcore.workloads.generate import Generate
from perfcore.workloads.kv_cache import Decode
from perfcore.workloads.linear import Linear
from perfcore.workloads.matmul import BatchedMatmul, Matmul
from perfcore.workloads.plugin import UsersCode
from perfcore.workloads.profiler import Add, Mlp
from perfcore.workloads.train_step import TrainStep


def _profiled(case: Case) -> Workload:
    if other := borrowed(case):
        return build(other[0].name, other[1])
    return Add(case) if case.params["op"] == "add" else Mlp(case)


_WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    "ceilings": ceiling_probe,
    "matmul": Matmul,
    "fusion": Fusion,
    "attention": Attention,
    "kv_cache": Decode,
    "profiler": _profiled,
    "decode": DecodeAttention,
    "linear": Linear,
    "bmm": BatchedMatmul,
    "train_step": TrainStep,
    "generate": Generate,
    "precision": numbers.precision,
    "accumulation": numbers.Accumulation,
    "power": numbers.Power,
    "working_set": memory.WorkingSet,
    "latency": memory.Latency,
    "coalescing": memory.Coalescing,
    "elementwise": memory.Elementwise,
    "tiling": threads.Tiling,
    "divergence": threads.Divergence,
    "overhead": layers.Overhead,
    "sigmoids": layers.Sigmoids,
    "checkpointing": layers.Checkpointing,
    "copies": transfers.Copies,
    "columnar": transfers.Columnar,
}


def build(experiment: str, case: Case) -> Workload:
    if experiment not in _WORKLOADS and isinstance(name := find(experiment).name, PluginName):
        return UsersCode(name, case)
    loading.deactivate()
    return _WORKLOADS[experiment](case)
