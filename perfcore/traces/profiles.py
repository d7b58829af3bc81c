"""The app's own profiles: what they launched, and whether torch's own table agrees with ours."""

from perfcore.traces import tables
from perfcore.traces.model import NONE, Kind, Record, Trace

_COMPILE_BOOKKEEPING = ("TorchDynamo Cache Lookup", "Pregraph bytecode")
_AGREEMENT_S = 1e-8  # per call: trace times are rounded to a nanosecond


def launched(trace: Trace, *, on_gpu: bool) -> list[str]:
    """Names of the GPU's kernels and copies or, on a CPU, of the outermost operators."""
    if on_gpu:
        return [trace.names[name] for name in trace.gpu.name]
    host = trace.host.take((trace.host.kind == Kind.OPERATOR) & (trace.host.parent == NONE))
    names = (trace.names[name] for name in host.name[host.start_ns.argsort(kind="stable")])
    return [name for name in names if name not in _COMPILE_BOOKKEEPING]


def disagreements(trace: Trace, key_averages: list[Record]) -> list[str]:
    """Names whose calls or self times differ from `key_averages()`."""
    loose = {row["name"] for row in tables.without_operator(trace)}
    ours = {(False, op["name"]): op for op in tables.operators(trace) if op["name"] not in loose}
    ours |= {(True, kernel["name"]): kernel for kernel in tables.kernels(trace)}
    regions = {row["name"] for row in tables.annotations(trace)}
    theirs = {
        (row["on_gpu"], row["name"]): row
        for row in key_averages
        if row["name"] not in regions and not row["name"].startswith("ProfilerStep")
    }

    def agrees(key: tuple[bool, str]) -> bool:
        if key not in ours or key not in theirs or ours[key]["calls"] != theirs[key]["calls"]:
            return False
        times = ours[key].keys() & {"self_cpu_s", "cpu_s", "self_gpu_s"}
        allowed_s = _AGREEMENT_S * ours[key]["calls"]
        return all(abs(ours[key][name] - theirs[key][name]) <= allowed_s for name in times)

    return sorted(key[1] for key in ours.keys() | theirs.keys() if not agrees(key))
