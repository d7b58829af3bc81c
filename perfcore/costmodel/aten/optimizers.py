"""Fused optimizers and `foreach` operators, which pass over whole lists of tensors."""

from perfcore.costmodel.aten.call import UNKNOWN_DTYPE, Call, Work, launch, no_formula

PREFIXES = ("aten::_foreach_", "aten::_fused_adam", "aten::_fused_sgd", "aten::_fused_adagrad")
_CHUNK = 65_536  # elements that a block takes
_MOST_BLOCKS = 320  # of a launch: their addresses must fit in its arguments
_MOST_TENSORS = (110, 64, 48, 36, 30)  # and so must these, by the number of lists


def over_lists(call: Call) -> Work:
    """A trace does not record a list's dtype, so it is taken to be fp32."""
    lists = [each for each in call.arguments if isinstance(each, list) and each]
    if not lists or lists[0] is not call.at(0):
        raise no_formula(call)
    first, is_fused = lists[0], "_fused_" in call.name
    sizes = [tensor.elements for tensor in first]
    read = sum([tensor.elements for tensor in each] == sizes for each in lists[:4])
    written = read - 1 if is_fused else int("_norm" not in call.name)  # all but the gradients
    untyped = first[0].dtype == UNKNOWN_DTYPE and not first[0].storage
    elements = sum(sizes)
    traffic_bytes = (read + written) * elements * (4 if untyped else first[0].element_bytes)

    blocks = sum(-(-size // _CHUNK) for size in sizes)
    launches = max(-(-blocks // _MOST_BLOCKS), -(-len(sizes) // _MOST_TENSORS[read - 1]))
    kind = "optimizer: " + ("Adam" if "adam" in call.name else "SGD" if is_fused else "foreach")
    # A launch lasts at least as long as its fullest block.
    longest = min(max(sizes), _CHUNK)
    each = launch(
        kind,
        elements / launches,
        traffic_bytes / launches,
        blocks=elements / launches / max(longest, 1),
    )
    work = Work("pointwise", elements, traffic_bytes, assumed="its tensors are fp32" * untyped)
    return work.run_as(*[each] * launches)
