"""The formulas of a step's memory and time, with the numbers in."""

from perfcore import units
from perfcore.llm.model import forward_flops, parameters
from perfcore.llm.training.findings import place
from perfcore.llm.training.forecast import Forecast, peak_flops_per_s
from perfcore.llm.training.timing import PASSES, exchange
from perfcore.ui import link_settings
from perfcore.ui.model_plan import kernel_formula
from perfcore.ui.training.step_charts import PARTS


def formulas(forecast: Forecast) -> list[str]:
    model, setup, step = forecast.model, forecast.setup, forecast.step
    stored, peak, count = setup.stored, forecast.peak, parameters(model)
    peak_rate = peak_flops_per_s(forecast.card, setup.matmul_dtype)
    parts = zip(PARTS, forecast.memory, strict=True)
    kinds = " + ".join(f"{units.duration(s)} {name}" for name, s in step.kinds_s.items())
    lines = [
        f"# Memory on one GPU, in {place(forecast, peak)}",
        f"state = {count:,} parameters · ({stored.weight_bytes} B weight + {stored.weight_bytes} B "
        f"gradient + {stored.optimizer_bytes} B optimizer) = "
        f"{units.size(count * stored.state_bytes)}, before any sharding",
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
        f"Python = {step.launches:,} operators · {units.duration(step.host_s / step.launches)}"
        f" = {units.duration(step.host_s)}",
    ]
    if setup.gpus > 1:
        lines += link_settings.formula(forecast.link, exchange(model, setup))
        lines.append(
            "kernels + one layer's transfers, which nothing hides = "
            f"{units.duration(step.kernels_s + step.exposed_s)}"
        )
    return [
        *lines,
        f"step = the slowest of these = {units.duration(step.time_s)}",
        f"useful work = {PASSES} · {units.work(forward_flops(model, setup.seq))} forward · "
        f"{setup.batch * setup.accumulation:,} sequences = {units.work(step.useful_flops)}",
        f"MFU = useful work / step / {units.rate(peak_rate)} = {units.percent(forecast.mfu)}",
    ]
