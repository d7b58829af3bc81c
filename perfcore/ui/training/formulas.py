"""The formulas of a step's memory and time, with the numbers in."""

from perfcore import units
from perfcore.llm.model import parameters
from perfcore.llm.training.adapters import packed, target_modules
from perfcore.llm.training.findings import place
from perfcore.llm.training.forecast import Forecast, peak_flops_per_s
from perfcore.llm.training.memory import optimizer_bytes, weight_bytes
from perfcore.llm.training.timing import PASSES, exchange
from perfcore.ui import link_settings
from perfcore.ui.model_plan import kernel_formula
from perfcore.ui.training.step_charts import PARTS


def _state(forecast: Forecast) -> list[str]:
    """Before any sharding."""
    step, trained = (forecast.model, forecast.style, forecast.setup), forecast.trainable_parameters
    setup, count, lines = forecast.setup, parameters(forecast.model), []
    terms = [f"{count:,} · {setup.stored.weight_bytes} B"]
    if quantized := packed(*step):
        bits = 8 * quantized.stored_bytes / quantized.parameters
        terms = [f"{quantized.parameters:,} · {bits:.3f} bits, scales included"]
        terms.append(f"{count - quantized.parameters:,} · {setup.stored.weight_bytes} B")
    if setup.lora_rank:
        terms.append(f"{trained:,} · 4 B")
        lines.append(f"adapters = Σ rank · (inputs + outputs) over {target_modules(*step)}")
    state_bytes, each = optimizer_bytes(*step), setup.trained.weight_bytes
    return [
        *lines,
        f"weights = {' + '.join(terms)} = {units.size(weight_bytes(*step))}, before any sharding",
        f"gradients = {trained:,} trained · {each} B = {units.size(trained * each)}",
        f"optimizer = {trained:,} · {state_bytes / trained:.3g} B = {units.size(state_bytes)}",
    ]


def formulas(forecast: Forecast) -> list[str]:
    model, setup, step = forecast.model, forecast.setup, forecast.step
    peak, sequences = forecast.peak, setup.batch * setup.accumulation
    passes = f"{PASSES} products for each trained weight and 2 for each frozen one"
    peak_rate = peak_flops_per_s(forecast.card, setup.matmul_dtype)
    parts = zip(PARTS, forecast.memory, strict=True)
    kinds = " + ".join(f"{units.duration(s)} {name}" for name, s in step.kinds_s.items())
    lines = [
        f"# Memory on one GPU, in {place(forecast, peak)}",
        *_state(forecast),
        "a gradient exists once the backward pass has reached it; with accumulation, throughout",
        f"peak = {' + '.join(f'{units.size(size)} {part}' for part, size in parts if size)}",
        f"     = {peak.fixed_bytes:,} B + batch {setup.batch:,} · {peak.sequence_bytes:,} B"
        f" = {units.size(forecast.memory.total_bytes)}",
        f"largest batch = the most for which every moment is under "
        f"{units.size(forecast.capacity_bytes)} = {forecast.largest_batch:,}",
        "",
        "# Time",
        kernel_formula(forecast.card, [setup.matmul_dtype]),
        f"kernels = {kinds} = {units.duration(step.kernels_s)}",
        f"Python = {step.launches:,} launches and any hooks = {units.duration(step.host_s)}, "
        "beside the kernels",
        f"the GPU's waits for Python, layer by layer = {units.duration(step.idle_s)}",
        f"kernels + waits = {units.duration(step.alone_s)}",
    ]
    if setup.gpus > 1:
        lines += link_settings.formula(forecast.link, exchange(model, forecast.style, setup))
        lines.append(
            "that + one layer's transfers, which nothing hides = "
            f"{units.duration(step.alone_s + step.exposed_s)}"
        )
    return [
        *lines,
        f"step = the slowest of these = {units.duration(step.time_s)}",
        f"useful work = {units.work(step.useful_flops / sequences)}, at {passes}, · "
        f"{sequences:,} sequences = {units.work(step.useful_flops)}",
        f"MFU = useful work / step / {units.rate(peak_rate)} = {units.percent(forecast.mfu)}",
    ]
