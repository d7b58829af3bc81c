"""The KV cache page for the small decoder: cache size against the card, and the decoded tokens."""

import streamlit as st

from perfcore import units
from perfcore.experiments.kv_cache import cache_bytes, model_bytes, most_that_fits, sharing_schemes
from perfcore.experiments.sweeps import doublings
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import GOLD, RED, TEAL, Axis
from perfcore.ui.experiment_view import Picture
from perfcore.ui.frame.view import View

_COLOURS = (RED, GOLD, TEAL)


def _show_sizes(view: View) -> None:
    sweep = view.sweep
    assert sweep, "the declaration has axes"
    axis, device, schemes = sweep.names[0], view.source.device, sharing_schemes(sweep.focus)
    full = {name: most_that_fits(params, axis, device) for name, params in schemes.items()}
    marks = [plots.selected(sweep.position(sweep.focus))]
    if (free_bytes := device.capacity_bytes - model_bytes(sweep.focus)) > 0:
        marks.append(plots.level(free_bytes, f"{units.size(free_bytes)} free beside the weights"))
    stops = doublings(sweep.span[0], 2 * max(*full.values(), sweep.span[1]))
    for name, params in schemes.items():
        values = sorted({*stops, sweep.focus[axis]})
        marks += plots.line(name, ((x, cache_bytes(params, **{axis: x})) for x in values))
        if most := full[name]:
            tip = f"{name} fills the memory at {axis} {most:,}"
            marks.append(plots.cross(most, cache_bytes(params, **{axis: most}), tip, name))
    axes = Axis(axis.capitalize(), log=True, unit=""), Axis("KV cache", log=True, unit="B")
    colours, origin = dict(zip(schemes, _COLOURS, strict=False)), f"Computed for {device.name}"
    key = "×: the memory is full."
    view.chart(plots.curves("Cache size", key, axes, colours, marks, 390, origin=origin))


def _show_schemes(view: View) -> None:
    records, device = [], view.source.device
    for name, params in sharing_schemes(view.focus[0].case.params).items():
        row = next((r for r in view.rows if r.case[:2] == (params, "cached")), None)
        records.append(
            {
                "scheme": name,
                "kv_heads": params["kv_heads"],
                "bytes_per_token": cache_bytes(params, context=1, batch=1),
                "cache_bytes": cache_bytes(params),
                "longest_context_at_this_batch": most_that_fits(params, "context", device),
                "largest_batch_at_this_context": most_that_fits(params, "batch", device),
                "source": row and row.source,
                "predicted_s": row and row.predicted_s,
                "measured_s": row and row.time_s,
            }
        )
    view.table("Sharing keys and values", records, titled=False)


def _show_tokens(view: View) -> None:
    details = next((r.measurement.details for r in view.swept if r.measurement and r.time_s), None)
    if not details:
        st.caption("The tokens come with a measurement, and these settings have none yet.")
        return
    cached, uncached = details["tokens_cached"], details["tokens_uncached"]
    same = sum(a == b for a, b in zip(cached, uncached, strict=True))
    st.markdown(
        f"Greedy decoding in fp32 with this decoder's random weights gave **the same token at "
        f"{same} of {len(cached)} steps** with and without the cache."
    )
    lines = {"with cache": cached, "without": uncached}
    st.text("\n".join(f"{k:11}" + "".join(f"{t:5}" for t in v) for k, v in lines.items()))


PICTURES = (
    Picture("Cache size", _show_sizes),
    Picture("Sharing keys and values", _show_schemes),
    Picture("The same tokens, with and without the cache", _show_tokens),
)
