"""Batch, layer, RMS and group normalisation, forward and backward.

Each needs its statistics before it can write anything. Layer norm keeps a row on chip meanwhile;
the others read their input twice.
"""

from collections.abc import Callable
from functools import partial
from math import prod

from perfcore.costmodel.aten.call import Call, Tensor, Work, aten, launch
from perfcore.costmodel.aten.elementwise import made_contiguous, one_pass
from perfcore.costmodel.aten.reductions import reduced
from perfcore.costmodel.counts.matmul import round_up
from perfcore.costmodel.kernels import KernelCall

_BLOCK_THREADS = 512
_RUNNING_BLOCKS = 264  # two on each of 132 SMs
_MANY_ROWS = 64 * 1024  # from here, layer norm spreads its weight's gradient over rows too


def _least(call: Call) -> tuple[Work, Tensor, bool]:
    """The work of one pass, the tensor that is normalised, and whether this goes backward."""
    backward, first = "backward" in call.name, call.tensor(0)
    output = call.results[0] if call.results else Tensor(first.sizes, first.dtype)
    if output.sizes != first.sizes:  # the input wants no gradient
        output = first.resized(first.sizes)
    x = call.tensor(int(backward and "cudnn" not in call.name and "miopen" not in call.name))
    return one_pass("norm", call.tensors(range(1 + backward)), output), x, backward


def _threads(elements: int) -> int:
    """A block as wide as an image, in powers of two, walks over it in whole steps."""
    return round_up(elements, min(max(1 << (elements - 1).bit_length(), 32), _BLOCK_THREADS))


def _by_channel(x: Tensor, name: str, backward: bool, training: bool) -> list[KernelCall]:
    """In NCHW one block sums each channel, so that few channels leave most SMs idle."""
    (batch, channels), pixels, size_bytes = x.sizes[:2], prod(x.sizes[2:]), x.dense_bytes
    threads = batch * channels * _threads(pixels)
    # A block reads its channel again at once, so L2 need hold only the running blocks'.
    held_bytes = size_bytes * min(_RUNNING_BLOCKS / channels, 1)
    whole = partial(launch, blocks=channels, steps=threads, reused_bytes=held_bytes)
    if backward:
        turns = batch * channels * round_up(pixels, _BLOCK_THREADS)
        return [whole(f"{name} backward", turns, 5 * size_bytes)]
    if training and "cuDNN" in name:
        return [whole(f"{name} training", x.elements, 3 * size_bytes)]
    scale = launch(f"{name} scale", x.elements, 2 * size_bytes, steps=32 * batch * channels)
    sums = launch(f"{name} statistics", threads, size_bytes, blocks=channels, steps=1024 * channels)
    return [scale, sums] if training else [scale]


def _by_pixel(x: Tensor, name: str, backward: bool, training: bool) -> list[KernelCall]:
    """In NHWC up to 128 blocks share each strip of 32 channels."""
    channels, size_bytes = x.sizes[1], x.dense_bytes
    if "cuDNN" in name:
        kind, passes = (
            ("backward", 5) if backward else ("training", 3) if training else ("scale", 2)
        )
        return [launch(f"{name} {kind}", x.elements, passes * size_bytes)]
    strips, pixels = -(-channels // 32), x.elements // channels
    elements, blocks = (
        pixels * round_up(channels, min(channels, 32)),
        strips * min(-(-pixels // 256), 128),
    )
    striped = partial(launch, elements=elements, blocks=blocks, steps=_BLOCK_THREADS * blocks)
    kind = f"{name} " + ("backward" if backward else "scale")
    moved_bytes = (2 + backward) * size_bytes
    # PyTorch has only general kernels for volumes, and for the gradient with frozen statistics.
    if backward and not training:
        kernels = [launch(f"{kind} frozen", x.elements, moved_bytes)]
    elif len(x.sizes) == 5:
        kernels = [launch(f"{kind} 3D" + " frozen" * (not training), x.elements, moved_bytes)]
    else:
        kernels = [striped(kind, traffic_bytes=moved_bytes)]
    if backward:
        kernels.append(striped(f"{name} gradient sums", traffic_bytes=2 * size_bytes))
    elif training and len(x.sizes) == 5:
        kernels += reduced(x, (0, 2, 3, 4), "variance")
    elif training:
        kernels.append(striped(f"{name} statistics", traffic_bytes=size_bytes))
    return kernels


def batch_norm(call: Call) -> Work:
    work, x, backward = _least(call)
    if len(x.sizes) < 2 or not x.elements:
        return work
    # cuDNN has no bf16 kernels, and wants fp32 weights.
    cudnn = not call.name.startswith(("aten::native", "aten::_native")) and not call.followed
    if call.followed:
        weights = [t.dtype for t in call.tensors() if len(t.sizes) == 1]
        cudnn = x.dtype in ("fp32", "fp16") and weights[:2] == ["fp32"] * 2 and len(x.sizes) > 2
    flags = [each for each in call.arguments if each in ("True", "False")]
    training = flags[0] == "True" if flags else "no_training" not in call.name
    last = x.is_channels_last or prod(x.sizes[2:]) == 1
    name = f"batch norm: {'cuDNN ' * cudnn}{'NHWC' if last else 'NCHW'}"
    return work.run_as(*(_by_pixel if last else _by_channel)(x, name, backward, training))


def layer_norm(call: Call) -> Work:
    """A block takes a row, and costs as much as hundreds of elements however short that is."""
    work, x, backward = _least(call)
    if not (x.sizes and x.elements):
        return work
    width = prod(call.numbers(1 + backward)) if call.numbers(1 + backward) else x.sizes[-1]
    rows = max(x.elements // max(width, 1), 1)
    name = "layer norm: " + ("RMS " if "rms" in call.name else "")
    kind = name + ("backward" if backward else "forward")
    kind += " fp32" if x.element_bytes > 2 else ""
    kernels = [launch(kind, x.elements, work.traffic_bytes, blocks=rows, steps=128 * rows)]
    wanted = call.numbers(len(call.arguments) - 1)
    if backward and (any(wanted[1:]) or not wanted):
        # A block sums 32 columns over all the rows, so that narrow rows leave most SMs idle.
        strips = -(-width // 32)
        summing = launch(
            "layer norm: weights", 32 * strips * rows, 2 * x.dense_bytes, blocks=strips
        )
        if rows > _MANY_ROWS and strips < 66:
            summing = launch("layer norm: weights of many rows", x.elements, 2 * x.dense_bytes)
        kernels.append(summing)
    return work.run_as(*kernels, *made_contiguous(call, *call.tensors(range(1 + backward))))


def group_norm(call: Call) -> Work:
    """A block sums one image's group, or going back its channel. The kernels take only NCHW."""
    work, x, backward = _least(call)
    if len(x.sizes) < 2 or not x.elements:
        return work
    (batch, channels), size_bytes = x.sizes[:2], x.dense_bytes
    groups = (call.numbers(8 if backward else 6) or [1])[0]
    blocks = batch * (channels if backward else max(groups, 1))
    threads = _BLOCK_THREADS if x.elements >= _BLOCK_THREADS * blocks else 32
    name = "group norm: " + ("backward" if backward else "forward")
    read_bytes = (1 + backward) * size_bytes
    kernels = [
        launch(f"{name} scale", x.elements, read_bytes + size_bytes),
        launch(f"{name} sums", x.elements, read_bytes, blocks=blocks, steps=threads * blocks),
    ]
    if backward:  # up to 128 images, a thread walks over all of them
        kernels.append(
            launch("group norm: weights", batch if batch <= 128 else batch / 16, 0, blocks=1)
        )
    copies = made_contiguous(call, *call.tensors(range(1 + backward)))
    return work.run_as(*kernels).with_helpers(*copies, workspace_bytes=len(copies) * size_bytes)


def _both_ways(names: str) -> tuple[str, ...]:
    return tuple(name + end for name in aten(names) for end in ("", "_backward"))


_FUNCTIONAL = "_native_batch_norm_legit _native_batch_norm_legit_no_training"
FORMULAS: dict[str, Callable[[Call], Work]] = {
    **dict.fromkeys(_both_ways("native_batch_norm cudnn_batch_norm miopen_batch_norm"), batch_norm),
    **dict.fromkeys(aten(f"{_FUNCTIONAL} _native_batch_norm_legit_functional"), batch_norm),
    **dict.fromkeys(_both_ways("native_layer_norm _fused_rms_norm"), layer_norm),
    **dict.fromkeys(_both_ways("native_group_norm"), group_norm),
}
