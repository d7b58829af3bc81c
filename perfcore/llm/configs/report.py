"""A model's figures at one context and batch on one card, for pages and the command line."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from perfcore.dtypes import DTYPE_BYTES
from perfcore.errors import InputError
from perfcore.llm import model as counts
from perfcore.llm.blocks import Matrix
from perfcore.llm.configs.fields import MAX_CONTEXT
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.inference.memory import Memory, memory_of
from perfcore.llm.inference.precision import Precision
from perfcore.llm.inference.steps import Kernels

DTYPE = "bf16"


@dataclass(frozen=True)
class Report:
    """The fields of `perfcore model --json`. None stands for unknown."""

    name: str
    model_type: str
    context: int
    batch: int
    max_context: int | None
    parameters: int
    active_parameters: int | None
    weight_bytes: int
    exact: bool
    notices: tuple[str, ...]
    gpu_memory_bytes: int
    kv_cache_bytes: int | None = None
    kv_cache_uncapped_bytes: int | None = None
    recurrent_state_bytes: int | None = None
    forward_flops_per_token: int | None = None
    decode_flops_per_token: int | None = None
    decode_weight_bytes: int | None = None
    predicted_memory_bytes: int | None = None
    predicted_peak_bytes: int | None = None
    fits: bool | None = None
    largest_batch: int | None = None
    largest_context: int | None = None
    weight_format: str | None = DTYPE


def _saved_bytes(loaded: LoadedModel, copies: Callable[[Matrix], float]) -> int:
    """What the checkpoint's quantization takes off bf16, over so many copies of each layer."""
    return round(
        sum(
            (matrix.inputs * matrix.outputs * DTYPE_BYTES[DTYPE] - packed_bytes) * copies(matrix)
            for matrix, packed_bytes in (loaded.packed_bytes or {}).items()
        )
    )


def _stored_bytes(loaded: LoadedModel) -> int:
    return loaded.parameters * DTYPE_BYTES[DTYPE] - _saved_bytes(loaded, lambda m: m.stored)


def serving_memory(loaded: LoadedModel, capacity_bytes: int, cache_dtype: str = DTYPE) -> Memory:
    """Of the weights as they are stored, on one card, for a model whose cache is known."""
    if model := loaded.model:
        kernels = Kernels(model, Precision(cache=cache_dtype))
        memory = memory_of(kernels, model.vocabulary, capacity_bytes)
        return replace(memory, weight_bytes=_stored_bytes(loaded))
    assert loaded.cache is not None
    return Memory(capacity_bytes, _stored_bytes(loaded), loaded.cache, cache_dtype)


def report(loaded: LoadedModel, context: int, batch: int, gpu_memory_bytes: int) -> Report:
    if context < 1 or batch < 1:
        raise InputError(f"context and batch must be at least 1, got {context} and {batch}")
    notices, cache, model = loaded.notices, loaded.cache, loaded.model
    if loaded.max_context and context > loaded.max_context:
        notices += (f"The context is beyond the model's {loaded.max_context:,} positions.",)
    weight_bytes = _stored_bytes(loaded)
    sized = loaded.packed_bytes is not None
    figures = Report(
        name=loaded.name,
        model_type=loaded.family,
        context=context,
        batch=batch,
        max_context=loaded.max_context,
        parameters=loaded.parameters,
        active_parameters=loaded.active_parameters,
        weight_bytes=weight_bytes,
        exact=loaded.exact,
        notices=notices,
        gpu_memory_bytes=gpu_memory_bytes,
        fits=False if weight_bytes > gpu_memory_bytes else None,
        weight_format=(loaded.quantization or DTYPE) if sized else None,
    )
    if cache:
        memory = serving_memory(loaded, gpu_memory_bytes)
        limit = loaded.max_context or MAX_CONTEXT
        figures = replace(
            figures,
            kv_cache_bytes=cache.kv_bytes(context, batch, DTYPE),
            kv_cache_uncapped_bytes=cache.kv_bytes(context, batch, DTYPE, capped=False),
            recurrent_state_bytes=cache.state_bytes * batch,
            predicted_memory_bytes=weight_bytes + cache.total_bytes(context, batch, DTYPE),
            predicted_peak_bytes=memory.footprint(batch, context).total_bytes,
            fits=memory.fits(batch, context),
            largest_batch=memory.largest_batch(context),
            largest_context=memory.largest_context(batch, limit),
        )
    if not sized and not figures.fits:  # it may well fit as it is stored
        figures = replace(figures, fits=None)
    if model:
        saved_bytes = _saved_bytes(loaded, lambda matrix: counts.copies_read(matrix, batch))
        read_bytes = counts.parameters_read(model, batch) * DTYPE_BYTES[DTYPE] - saved_bytes
        figures = replace(
            figures,
            forward_flops_per_token=counts.forward_flops(model, context) // context,
            decode_flops_per_token=counts.decode_flops(model, context),
            decode_weight_bytes=read_bytes,
        )
    return figures
