"""The selected point's hardware counters, beside our counts."""

from collections.abc import Mapping, Sequence
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.analysis import counters
from perfcore.analysis.rows import Row
from perfcore.findings import listed, words
from perfcore.hardware import catalogue, ncu
from perfcore.plugins.outline import knows_bytes
from perfcore.results import recorded
from perfcore.results.counters import totals
from perfcore.ui.charts.roofline import variant_roofline
from perfcore.ui.charts.style import variant_colours
from perfcore.ui.frame.messages import as_text, literal
from perfcore.ui.frame.view import View

_LONGEST_KERNEL_NAME = 90
_PIXELS_PER_LETTER = 6
# By a table's own heading: the one to show, and what it means.
_COLUMNS = {
    "our (MB)": ("our count (MB)", "What its kernels must read and write, each byte once"),
    "dram (MB)": ("DRAM (MB)", "Read from DRAM and written to it, by the counters"),
    "l2 hit share (%)": ("L2 hits (%)", "The sectors that L2 already held, stores included"),
    "our sectors per request": ("our sectors", "Sectors a request, by our count"),
    "sectors per request": (
        "sectors a request",
        "The 32-byte sectors that a warp's load touches. Coalesced, that is 4 for 4 bytes a thread "
        "and 16 for 16 bytes. Loads through TMA are not among these.",
    ),
    "theoretical occupancy share (%)": (
        "possible (%)",
        "Theoretical occupancy: the warps that registers and shared memory leave room for",
    ),
    "achieved occupancy share (%)": (
        "occupancy (%)",
        "Achieved occupancy: an SM's resident warps, of the most that it can hold",
    ),
    "our tensor core share (%)": (
        "predicted tensor (%)",
        "Its tensor-core FLOPs at the datasheet's peak, over the predicted time",
    ),
    "tensor core share (%)": ("tensor cores (%)", "The cycles in which they were at work"),
    "main stall": ("main stall", "What warps wait for longest, under Nsight Compute's name"),
}


def _table(view: View, title: str, records: Sequence[Mapping[str, object]]) -> None:
    columns = {}
    for heading, (label, meaning) in _COLUMNS.items():
        # Left to itself, a column is as wide as the table's own heading.
        look: dict[str, Any] = {"help": meaning, "width": _PIXELS_PER_LETTER * len(label) + 18}
        if heading.endswith(("%)", "request")):
            columns[heading] = st.column_config.NumberColumn(label, format="%.1f", **look)
        else:
            columns[heading] = st.column_config.Column(label, help=meaning)
    is_counted = any(row.counters for row in view.focus)
    origin = view.page.source_origin(None if is_counted else "predicted")
    view.page.table(title, records, columns, origin=origin, size_unit="MB", titled=False)


def _offer(view: View, rows: Sequence[Row]) -> None:
    """The button, or why there is none."""
    source, jobs, has_some = view.source, view.jobs, any(row.counters for row in rows)
    if jobs is None:
        if not has_some:
            lacks = "This recording holds no counters for this point" * (source.kind == "recorded")
            others = recorded.counted_on(rows[0].experiment.name)
            names = [catalogue.by_key(gpu).label for gpu in others if gpu != source.gpu]
            elsewhere = f"The recording of the {listed(names)} has some. " if names else ""
            st.caption(
                f"{lacks or 'Nothing here was measured'}, so the table has only our counts. "
                f"{elsewhere}With a GPU of your own and Nsight Compute, a button here reads them."
            )
    elif reason := ncu.why_unavailable(source.device):
        st.info(f"{reason[0].upper()}{reason[1:]}. The table has only our counts.")
    elif wanted := [row for row in rows if row.time_s and not counters.why_not_counted(row)]:
        with st.container(horizontal=True, vertical_alignment="center"):
            st.button(
                "Read the counters again" if has_some else "Read the counters",
                help="Run each variant under Nsight Compute, in a process of its own. Each takes "
                "ten seconds or more.",
                disabled=jobs.running,
                on_click=jobs.count_now,
                args=(wanted,),
            )
            if (job := jobs.job) and job.counts and job.running:
                st.caption(f"{job.done} of {job.total} done: {job.stage}")
        if job and job.counts and job.error:
            st.error(
                f"No counters were read: {job.error}."
                if ncu.is_advice(job.error)
                else literal(job.error)
            )
    elif not any(map(counters.why_not_counted, rows)):
        st.caption("The counters can be read once the selected point has been timed.")


def _show_kernels(view: View, rows: Sequence[Row]) -> None:
    names = ("dram_bytes", "l2_hit_share", "sectors_per_request", "achieved_occupancy_share")
    records = [
        {"variant": row.variant, "kernel": units.clipped(kernel["name"], _LONGEST_KERNEL_NAME)}
        | {"time_s": read.kernel_time_s}
        | {name: getattr(read, name) for name in (*names, "tensor_core_share", "main_stall")}
        for row in rows
        for kernel in row.counted_kernels
        for read in [totals([kernel])]
    ]
    if records and st.toggle("Show each kernel"):
        _table(view, "Counters of each kernel", records)


def show(view: View, colours: Mapping[str, str] | None = None) -> None:
    rows = [row for row in view.focus if row.status == "ok"]
    if not view.source.device.is_gpu:
        st.caption("Hardware counters are read from an NVIDIA GPU, and this source is a CPU.")
        return
    if not rows:
        st.caption("No variant runs at the selected point.")
        return
    _offer(view, rows)
    records = [counters.record(row, knows_bytes(row)) for row in rows]
    if any(value is not None for each in records for value in list(each.values())[1:]):
        _table(view, "Counters", records)
    counted = [row for row in rows if row.counters]
    said = ((row.variant, words(*counters.findings(row, knows_bytes(row)))) for row in counted)
    view.page.takeaway(*(f"**{variant}**: {text}" for variant, text in said))
    missing: dict[str, list[str]] = {}
    job = view.jobs.job if view.jobs else None  # in the store, no failure hides earlier counters
    fresh = {each.key: each for each in list(job.results)} if job and job.counts else {}
    for row in rows:
        latest = fresh.get(row.counted.key, row.counted) if row.counted else None
        if reason := counters.why_not_counted(row) or (latest and latest.reason):
            missing.setdefault(reason, []).append(f"**{row.variant}**")
    for reason, names in missing.items():
        st.caption(f"Not read for {listed(names)}: {as_text(reason.removesuffix('.'))}.")
    if not counted:
        return
    st.caption(
        "Nsight Compute runs each kernel alone and on empty caches, so none finds in L2 what the "
        "kernel before it wrote. Times come from the timer, not from this run."
    )
    colours = colours or variant_colours([row.variant for row in view.focus])
    on_roofline = counted[0].experiment.on_roofline
    if on_roofline and (
        chart := variant_roofline(view.source, [], counted, colours, "Measured intensity")
    ):
        view.chart(chart)
    _show_kernels(view, counted)
