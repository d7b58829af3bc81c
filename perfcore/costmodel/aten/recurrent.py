"""cuDNN's LSTM, GRU and plain RNN.

Each direction of each layer has one GEMM over the whole sequence, and then a small GEMM and an
elementwise kernel for each time step. A narrow layer runs all its steps in one persistent kernel.
"""

from dataclasses import replace

from perfcore.costmodel.aten.call import Call, NoModelError, Work, launch, looped, stored_bytes
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.kernels import Gemm, KernelCall

FORWARD, BACKWARD = "aten::_cudnn_rnn", "aten::_cudnn_rnn_backward"
MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")
GATES = (1, 1, 4, 3)
_PERSISTENT_BYTES = 2**18  # of recurrent weights, which one SM's registers must hold
_BLOCK_COLUMNS = 32


def network(call: Call) -> Work:
    """Every time step of a packed sequence is given the mean batch."""
    backward, x, state = (
        call.name == BACKWARD,
        call.tensor(0, range(2, 4)),
        call.tensor(4, range(3, 4)),
    )
    at = 10 if backward else 6
    settings = [n for index in (0, 1, 3, 7) for n in call.numbers(at + index)]
    if len(settings) != 4 or min(x.elements, state.elements, *settings[1:3], settings[3] + 1) < 1:
        raise NoModelError("its sizes are not recorded")
    (mode, hidden, layers, bidirectional), (_, batch, width) = settings, state.sizes
    tokens, gates, directions = (
        x.elements // x.sizes[-1],
        GATES[mode % 4] * hidden,
        1 + bidirectional,
    )
    steps = len(call.numbers(at + 8)) or max(tokens // batch, 1)
    batch, way = ceil_div(tokens, steps), "backward" if backward else "forward"

    def gemm(m: int, n: int, k: int, layout: str = "nt") -> KernelCall:
        moved_bytes = (m * k + k * n + m * n) * x.element_bytes
        return KernelCall("", 2 * m * n * k, moved_bytes, kernel=Gemm(m, n, k, x.dtype, layout))

    step_bytes = 3 * batch * gates * x.element_bytes
    step = [gemm(batch, width, gates, "nn") if backward else gemm(batch, gates, width)]
    step += [launch(f"recurrent: cell {way}", batch * gates, step_bytes)]
    step += [gemm(batch, width, hidden)] * (width != hidden)  # an LSTM's projection
    loop = [replace(each, count=steps) for each in step]
    # torch also asks for a persistent kernel for one fp16 layer of round sizes.
    asked = x.dtype == "fp16" and layers * directions == 1 and mode != MODES.index("gru")
    asked &= (
        hidden <= 1024 and batch <= 128 and not (hidden % 128 or x.sizes[-1] % 128 or batch % 8)
    )
    narrow = x.dtype != "bf16" and 4 * gates * hidden <= _PERSISTENT_BYTES
    if width == hidden and (narrow or (asked and len(x.sizes) == 3)):
        kind = f"recurrent: persistent {way}" + " fp32" * (x.element_bytes > 2)
        loop = [looped(kind, batch, steps * max(hidden / 64, 1), steps * step_bytes)]
    kernels = []
    for features in [x.sizes[-1], *[directions * width] * (layers - 1)]:
        whole = [gemm(tokens, gates, features)]
        if backward:
            kind = "recurrent: bias sums" + " GRU" * (mode == MODES.index("gru"))
            whole = [gemm(tokens, features, gates, "nn")]
            whole += [gemm(gates, columns, tokens, "tn") for columns in (features, width)]
            blocks = ceil_div(gates, _BLOCK_COLUMNS)
            whole += [looped(kind, blocks, tokens / 32, tokens * gates * x.element_bytes)]
        kernels += [*whole, *loop] * directions
    flops = 2 * tokens * gates * directions * (x.sizes[-1] + (layers - 1) * directions * width)
    flops += 2 * tokens * directions * layers * width * (gates + hidden * (width != hidden))
    weight_bytes = flops // (2 * tokens) * x.element_bytes
    least_bytes = stored_bytes([x]) + weight_bytes + tokens * directions * width * x.element_bytes
    work = Work("recurrent", flops * (1 + backward), least_bytes * (1 + backward), x.dtype)
    workspace_bytes = tokens * gates * directions * (layers if backward else 1) * x.element_bytes
    return work.run_as(*kernels).with_helpers(workspace_bytes=workspace_bytes)
