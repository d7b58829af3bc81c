"""torch.compile, as Inductor's fusion of the operators between library calls.

A value is stored if a library reads it, if it outlives the compiled code, or if computing it again
would read more than it takes. Any other is recomputed inside each kernel that needs it, in the
backward pass too. Kernels that pass over the same tensor become one.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from perfcore.costmodel.aten.call import Call, Storage, Tensor, Work, launch
from perfcore.costmodel.aten.copies import INDEX_PUTS
from perfcore.costmodel.aten.elementwise import DEAR, compiled
from perfcore.costmodel.steps import changes
from perfcore.costmodel.steps.operations import Allocation, Operation, Recording

_EXTERNAL = (
    *("sort", "topk", "_fused_", "_foreach_", "_local_scalar_dense"),
    *("_fft_", "_embedding_bag", "histc", "bincount", "nonzero", "torchvision::"),
    # Atomic adds set their time, and fusing does not shorten those.
    *("scatter_add", "scatter_reduce", "index_add", "grid_sampler_2d_backward"),
    *("upsample_bilinear2d_backward", "upsample_bicubic2d_backward"),
)
_OVERWRITE = ("copy_", "fill_", "zero_", "bernoulli_", "uniform_", "normal_")
_ACROSS_ROWS = ("batch_norm", "group_norm", "layer_norm_backward")
_WIDEST_KEPT_ROW = 2**14  # elements; wider ones have left L2 when the second pass begins
_SMALL = 8  # a tensor this many times smaller than a kernel's largest costs it nothing
_WORTH_STORING = 1.5  # the bytes that recomputing a value reads, over its own


@dataclass(eq=False)
class _Value:
    """One version of a storage's contents."""

    tensor: Tensor
    maker: "_Node | None" = None
    readers: list["_Node"] = field(default_factory=list)
    stored: bool = True
    ready_at: int = -1  # the position of the kernel that writes it

    @property
    def size_bytes(self) -> int:
        return self.tensor.storage.size_bytes if self.tensor.storage else 0


_Reads = dict[_Value, int]  # the bytes that are read of each


@dataclass(eq=False)
class _Node:
    """An operation, and later a kernel."""

    operation: Operation
    position: int
    fusible: bool
    reads: _Reads
    writes: list[_Value] = field(default_factory=list)
    again_bytes: int = 0  # read a second time
    dear: set[str] = field(default_factory=set)  # the slow functions that it computes


def _identity(tensor: Tensor) -> int:
    return tensor.storage.identity if tensor.storage else id(tensor)


def _accumulates(operation: Operation) -> bool:
    return operation.call.name in INDEX_PUTS and any(operation.call.numbers(3))


def is_fusible(operation: Operation) -> bool:
    external = operation.name.startswith(_EXTERNAL) and "rms_norm" not in operation.name
    work = operation.work
    external |= _accumulates(operation)
    return operation.compiled and work is not None and not (external or work.on_tensor_cores)


def _dataflow(recording: Recording) -> list[_Node]:
    """With repeated casts merged. A value starts as stored only if it has to be."""
    latest: dict[int, _Value] = {}
    casts: dict[object, _Value] = {}
    nodes = []
    for position, operation in enumerate(recording.operations):
        inputs = operation.call.inputs()[operation.name in _OVERWRITE :]
        node = _Node(operation, position, is_fusible(operation), {})
        for tensor in inputs:
            value = latest.setdefault(_identity(tensor), _Value(tensor))
            node.reads[value] = min(
                node.reads.get(value, 0) + tensor.stored_bytes, value.size_bytes
            )
        for tensor in operation.call.results or ():
            value = _Value(tensor, node, stored=not node.fusible, ready_at=position)
            if node.fusible and operation.name == "_to_copy":
                value = casts.setdefault((*node.reads, inputs[0], tensor.dtype), value)
            latest[_identity(tensor)] = value
            node.writes += [value] if value.maker is node else []
        for value in node.reads:
            value.readers.append(node)
            value.stored |= not node.fusible
        nodes.append(node)
    for identity, value in latest.items():
        allocation = recording.allocations.get(identity)
        if allocation and (allocation.kind != "activations" or allocation.last >= len(nodes)):
            value.stored = True
    return nodes


def _takes_two_passes(operation: Operation) -> bool:
    """One for its sums and one to apply them, unless a row stays on chip between the two."""
    if operation.name == "native_batch_norm" and operation.call.numbers(5) == [0]:
        return False  # in inference it has its statistics already
    if "softmax" in operation.name:
        return max(operation.call.tensor(0).sizes[-1:], default=0) > _WIDEST_KEPT_ROW
    return any(part in operation.name for part in _ACROSS_ROWS)


def _inline(nodes: Iterable[_Node]) -> None:
    """Leaves each fusible node reading stored values only."""
    for node in (node for node in nodes if node.fusible):
        reads: _Reads = {}
        for value, size_bytes in node.reads.items():
            inlined = {value: size_bytes} if value.stored or not value.maker else value.maker.reads
            reads |= {each: max(size, reads.get(each, 0)) for each, size in inlined.items()}
        if "embedding" in node.operation.name and node.writes:  # only the rows looked up
            reads = {value: min(size, node.writes[0].size_bytes) for value, size in reads.items()}
        inlined_nodes = [v.maker for v in node.reads if v.maker and not v.stored]
        node.dear = (DEAR.keys() & {node.operation.name}).union(*(n.dear for n in inlined_nodes))
        node.again_bytes = max(
            (
                each.again_bytes
                for each in inlined_nodes
                if each.operation.phase == node.operation.phase
            ),
            default=0,
        )
        node.reads = reads
        if _takes_two_passes(node.operation):
            node.again_bytes = sum(reads.values())
        widest = max((value.tensor.elements for value in (*reads, *node.writes)), default=0)
        for value in node.writes:
            is_reduced = value.tensor.elements * _SMALL <= widest
            is_mask = node.operation.name == "native_dropout" and value.tensor.dtype == "bool"
            is_dear = sum(reads.values()) > _WORTH_STORING * value.size_bytes
            crosses = any(each.operation.phase != node.operation.phase for each in value.readers)
            is_shared = len(value.readers) > 1 or crosses
            value.stored |= bool(value.readers) and (
                is_reduced or is_mask or (is_dear and is_shared)
            )


def _kernels(nodes: Iterable[_Node]) -> list[_Node]:
    """A node joins the latest kernel over one of its large tensors, if its inputs are ready."""
    kernels: list[_Node] = []
    passing_over: dict[_Value, _Node] = {}
    for node in nodes:
        if not node.fusible:
            kernels.append(node)
            continue
        if not (writes := [value for value in node.writes if value.stored]):
            continue
        largest = max((*node.reads.values(), *(value.size_bytes for value in writes)))
        large = [value for value, size in node.reads.items() if size * _SMALL > largest]
        earlier = [passing_over[value] for value in large if value in passing_over]
        kernel = max(earlier, key=lambda each: each.position, default=None)
        if (
            kernel is None
            or kernel.operation.phase != node.operation.phase
            or any(value.ready_at > kernel.position for value in node.reads)
        ):
            kernels.append(kernel := _Node(node.operation, node.position, True, {}))
        kernel.reads |= {v: size for v, size in node.reads.items() if v not in kernel.writes}
        kernel.writes += writes
        kernel.dear |= node.dear
        kernel.again_bytes = max(kernel.again_bytes, node.again_bytes)
        if node.operation.name == "sum" and len(kernel.writes) > len(writes):
            summed = node.operation.call.tensor(0)  # across rows, as a bias's gradient is
            kernel.again_bytes += summed.stored_bytes * (
                summed.sizes[-1:] == writes[0].tensor.sizes[-1:]
            )
        for value in writes:
            value.ready_at = kernel.position
        passing_over |= dict.fromkeys((*large, *writes), kernel)
    return kernels


def _flat(tensor: Tensor, size_bytes: int) -> Tensor:
    storage = Storage(id(tensor), 0, size_bytes, tensor.element_bytes)
    return Tensor((size_bytes // tensor.element_bytes,), tensor.dtype, (1,), storage)


def _as_operation(kernel: _Node) -> Operation:
    if kernel.operation.compiled and _accumulates(kernel.operation):  # by atomics, with no sort
        return kernel.operation.calling(replace(kernel.operation.call, name="aten::index_add_"))
    if not kernel.fusible:
        return changes.padded(kernel.operation) if kernel.operation.compiled else kernel.operation
    tensors = [_flat(value.tensor, size) for value, size in kernel.reads.items()]
    tensors += [_flat(value.tensor, value.size_bytes) for value in kernel.writes]
    apart = [
        replace(tensor, storage=None) if tensor.dtype != "unknown" else tensor for tensor in tensors
    ]
    call = Call("_".join(["triton_poi_fused", *sorted(kernel.dear)]), (*apart,))
    work = compiled(call)
    if kernel.again_bytes:  # the sums are a kernel of their own, and another merges its parts
        sums = compiled(Call("triton_red_fused", (Tensor((kernel.again_bytes // 2,), "bf16"),)))
        both = Work("compiled", work.flops + sums.flops, work.traffic_bytes + sums.traffic_bytes)
        passes = [each.kernel_calls(call.name, "fp32")[0] for each in (work, sums)]
        work = both.run_as(*passes, launch("reduction: small", 1, 0))
    return kernel.operation._replace(call=call, work=work)


def _allocations(recording: Recording, kernels: list[_Node]) -> dict[int, Allocation]:
    """Compiled code frees a buffer after its last use. Eager code holds on as it did."""
    spans: dict[int, tuple[int, int]] = {}
    for index, kernel in enumerate(kernels):
        for value in (*kernel.reads, *kernel.writes):
            identity = _identity(value.tensor)
            spans[identity] = spans.get(identity, (index, index))[0], index
    allocations = {}
    for identity, allocation in recording.allocations.items():
        first, last = spans.get(identity, (len(kernels), -1))
        if allocation.first < 0:
            first, last = -1, len(kernels)
        elif allocation.kind == "gradients" or allocation.last >= len(recording.operations):
            last = len(kernels)
        allocations[identity] = allocation._replace(first=first, last=last)
    return allocations


def _prefers_channels_last(operations: Iterable[Operation]) -> bool:
    """Inductor's rule: not with grouped convolutions, other than depthwise ones."""
    forward = [each.call for each in operations if each.name == "convolution" and each.compiled]
    grouped = any(call.numbers(8) != [1] and call.tensor(1).sizes[1] > 1 for call in forward)
    return any(len(call.tensor(1).sizes) == 4 for call in forward) and not grouped


class FusedKernel(NamedTuple):
    position: int  # of its first operation
    generated: bool  # by Inductor; any other is that operation alone
    reads: dict[int, int]  # bytes, by a storage's identity
    writes: list[int]
    again_bytes: int


def fused_kernels(recording: Recording) -> list[FusedKernel]:
    """What `fused` decides, for a caller that keeps its own account of kernels and tensors."""
    _inline(nodes := _dataflow(recording))
    return [
        FusedKernel(
            kernel.position,
            kernel.fusible,
            {_identity(value.tensor): size for value, size in kernel.reads.items()},
            [_identity(value.tensor) for value in kernel.writes],
            kernel.again_bytes,
        )
        for kernel in _kernels(nodes)
    ]


def fused(recording: Recording) -> Recording:
    """The operations that are marked as compiled, as the kernels that Inductor makes of them."""
    if not any(each.compiled for each in recording.operations):
        return recording
    nodes = _dataflow(recording)
    _inline(nodes)
    kernels = _kernels(nodes)
    operations = [_as_operation(kernel) for kernel in kernels]
    if _prefers_channels_last(operations):
        operations = changes.channels_last(operations)
    allocations = _allocations(recording, kernels)
    return replace(recording, operations=(*operations,), allocations=allocations)
