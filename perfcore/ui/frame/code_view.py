"""The Code section: two variants side by side, from their source down to SASS."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from html import escape
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.analysis.code import findings, instructions
from perfcore.analysis.code.listing import LIBRARY, Code, Kernel
from perfcore.analysis.rows import Row
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.findings import words
from perfcore.plugins.outline import knows_bytes
from perfcore.runner import code_reader
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GOLD, GREEN, GREY, ORANGE, PURPLE, RED, TEAL, Axis
from perfcore.ui.frame import widgets
from perfcore.ui.frame.controls import UNFOLD
from perfcore.ui.frame.jobs import Jobs
from perfcore.ui.frame.layout import Origin, Page
from perfcore.ui.frame.messages import as_text
from perfcore.ui.frame.progress import redraw_while

_KINDS = dict(zip(instructions.KINDS, (BLUE, ORANGE, TEAL, GOLD, RED, GREEN), strict=True))
_STATES = {"full": BLUE, "part full": ORANGE, "idle": f"{GREY}44"}
_ROOMS = {"limit": PURPLE, "has room": GREY}
_MOST_WAVES = 8
_MOST_LINES = 6000
_TALLEST_LINES, _HEIGHT = 24, 520
_LONGEST_NAME = 52
_AFTER_TIMING = "Compiling would disturb the timing, so this waits until it ends or you cancel it."
_LISTING = f"max-height:{_HEIGHT}px;overflow:auto;font-size:0.78rem;line-height:1.35;tab-size:2"


def _name(row: Row) -> str:
    """A decoder's code is shown by phase, as its first variant runs it."""
    return str(row.case.params["phase"] if row.experiment.name == "generate" else row.variant)


def _outcome(row: Row) -> str:
    """Its bytes and its time, which the code beneath explains."""
    if not (time_s := row.time_s or row.predicted_s):
        return ""
    how = "predicted" if not row.time_s else "recorded" if row.source == "recorded" else "measured"
    moved = ""
    if row.experiment.on_roofline and knows_bytes(row):
        moved = f" moves {units.size(row.cost.traffic_bytes)} by our count, and"
    return f"It{moved} takes **{units.duration(time_s)}** ({how})."


def _text(text: str, language: str = "python") -> None:
    is_long = text.count("\n") > _TALLEST_LINES
    st.code(text, language, wrap_lines=True, height=_HEIGHT if is_long else "content")


def _source(page: Page, row: Row, code: Code, side: int) -> None:
    if code.source:
        _text(code.source, "cpp" if code.source.startswith("//") else "python")


def _generated(page: Page, row: Row, code: Code, side: int) -> None:
    if not code.generated:
        st.caption("There is no code from torch.compile for this variant, so this is its source.")
        _source(page, row, code, side)
        return
    whole = st.toggle("The whole file", key=f"code whole {side}")
    _text(code.generated if whole else code.essence or "")


def _chosen(kernels: Sequence[Kernel], side: int) -> Kernel:
    names = [f"{units.clipped(k.label, _LONGEST_NAME)}, grid {k.blocks:,}" for k in kernels]
    if len(kernels) == 1:
        st.text(names[0])
        return kernels[0]
    names = [f"{number}. {name}" for number, name in enumerate(names, 1)]  # two may be alike
    key = f"code kernel {side} {hash((*names,))}"
    return kernels[
        st.selectbox("Kernel", range(len(names)), format_func=names.__getitem__, key=key)
    ]


def _tinted(text: str, kind: str | None) -> str:
    style = f' style="background:{_KINDS[kind]}44" title="{kind}"' if kind in _KINDS else ""
    return f"<span{style}>{escape(text)}</span>"


def _listing(language: str) -> Callable[[Page, Row, Code, int], None]:
    def draw(page: Page, row: Row, code: Code, side: int) -> None:
        if why := findings.why_no_listing(code, row.case.device):
            st.caption(why)
        if not (kernels := [kernel for kernel in code.kernels if kernel.ptx]):
            return
        kernel = _chosen(kernels, side)
        if kernel.note:
            st.caption(as_text(kernel.note))
        if not (text := getattr(kernel, language)):
            return
        counts, lines = findings.instructions(text), instructions.marked(text)
        key = [_tinted(n.replace(" ", "\N{NO-BREAK SPACE}"), kind) for kind, n in counts.items()]
        st.html(f"{', '.join(key)}. Those in a loop count once.")
        with st.container(horizontal=True, vertical_alignment="center"):
            only = st.toggle("Only the marked lines", key=f"code marked {side}")
            name = f"{row.variant}.{language}"
            st.download_button("Download", text, name, on_click="ignore", key=f"code file {side}")
        lines = [each for each in lines if each[0] in _KINDS or not only]
        body = "\n".join(_tinted(line, kind) for kind, line in lines[:_MOST_LINES])
        st.html(f'<pre style="{_LISTING}" tabindex="0">{body}</pre>')
        if len(lines) > _MOST_LINES:
            st.caption(f"The first {_MOST_LINES:,} of {len(lines):,} lines.")

    return draw


def wave_cells(blocks: int, per_sm: int, sms: int) -> list[plots.Mark]:
    """The last waves of the grid, whose blocks go to the SMs in turn."""
    waves, cells = ceil_div(blocks, per_sm * sms), []
    for wave in range(max(0, waves - _MOST_WAVES), waves):
        for sm in range(sms):
            held = min(per_sm, max(0, ceil_div(blocks - wave * per_sm * sms - sm, sms)))
            state = "full" if held == per_sm else "part full" if held else "idle"
            tip = f"wave {wave + 1:,}, SM {sm}: {held} of {units.count(per_sm, 'block')}"
            cells.append(plots.cell(state, sm, wave + 1, tip=tip))
    return cells


def _origin(row: Row, kernel: Kernel) -> Origin:
    how = "Computed from the profile" if kernel.origin == LIBRARY else "Compiled"
    return Origin("computed", f"{how} for {row.case.device.name}")


def _occupancy(page: Page, row: Row, code: Code, side: int) -> None:
    device, sms = row.case.device, row.experiment.sm_count(row.case)
    if not code.kernels:
        st.caption(findings.why_no_listing(code, device))
        return
    kernel = _chosen(code.kernels, side)
    st.markdown(f"{findings.residence(kernel, device, sms).text} {as_text(kernel.note)}")
    if not ((resident := kernel.occupancy(device)) and resident.blocks_per_sm and kernel.blocks):
        return
    marks = []
    for name, blocks in resident.allowed.items():
        if name == "shared memory" and not kernel.shared_bytes:
            continue
        room = "limit" if name in resident.limited_by else "has room"
        label = findings.RESOURCES[name]
        marks += [plots.span(room, label, 0, blocks, f"{label}: room for {blocks:,}")]
        marks += [plots.label(blocks, label, f"{blocks:,}")]
    title, key = f"Room on an SM for {_name(row)}", "The shortest bar is the limit."
    page.chart(plots.bars(title, key, Axis("Blocks"), _ROOMS, marks), _origin(row, kernel))
    cells = wave_cells(kernel.blocks, resident.blocks_per_sm, sms)
    skipped = cells[0]["y"] - 1
    key = "A row is a wave." + f" Not drawn: {units.count(skipped, 'full wave')}." * (skipped > 0)
    height = 175 + 22 * len(cells) // sms
    chart = plots.grid(f"Waves of {_name(row)}", key, ("SM", "Wave"), _STATES, cells, height)
    page.chart(chart, _origin(row, kernel))


def _script(page: Page, row: Row, code: Code, side: int) -> None:
    if not code.script:
        st.caption(f"There is no script: {as_text(code.why_no_script or '')}.")
        return
    name = f"{row.experiment.name}_{row.variant}.py"
    with st.container(horizontal=True, vertical_alignment="center"):
        st.download_button("Download", code.script, name, on_click="ignore", key=f"script {side}")
        st.caption("It times this point without perfcore. The copy button is at its top right.")
    _text(code.script)


_VIEWS = {
    "Source": _source,
    "torch.compile": _generated,
    "PTX": _listing("ptx"),
    "SASS": _listing("sass"),
    "Occupancy and waves": _occupancy,
    "Copy as a script": _script,
}


def _record(row: Row, kernel: Kernel) -> dict[str, Any]:
    known = kernel.record(row.case.device, row.experiment.sm_count(row.case))
    counts = known["sass_instructions"] or {}
    return {
        "variant": _name(row),
        "kernel": units.clipped(kernel.label, _LONGEST_NAME),
        "launches": kernel.launches,
        "grid": " × ".join(f"{n:,}" for n in kernel.grid).removesuffix(" × 1").removesuffix(" × 1"),
        "waves": known["waves"] and round(known["waves"], 2),
        "occupancy (%)": known["occupancy_share"] and round(100 * known["occupancy_share"], 1),
        "limited_by": ", ".join(known["limited_by"] or ()) or None,
        "threads": kernel.threads,
        "registers": kernel.registers,
        "spilled (B)": kernel.spill_bytes,
        "shared (B)": kernel.shared_bytes,
        **{f"{k} (SASS)": counts.get(k) for k in ("global load", "global store", "tensor core")},
    }


def _pair(rows: Sequence[Row], view: str) -> list[Row]:
    """At first, the first or the compiled variant, beside our Triton kernel or else the last."""
    by_name: dict[str, Row] = {}
    for row in rows:
        by_name.setdefault(_name(row), row)
    names = [*by_name]
    meanings = {name: row.experiment.variant(row.variant).help for name, row in by_name.items()}
    compiled = [name for name in names if "torch.compile" in meanings[name]]
    if view == "torch.compile":  # it then stays, for its PTX and SASS
        st.session_state["code compiled"] = True
    first = compiled[0] if compiled and "code compiled" in st.session_state else names[0]
    second = next((name for name in names[1:] if name.startswith("triton")), names[-1])
    return [
        by_name[
            column.selectbox(
                "Variant",
                names,
                names.index(usual),
                key=f"code {side} {usual} {names}",
                label_visibility="collapsed",
            )
        ]
        for side, (column, usual) in enumerate(zip(st.columns(2), (first, second), strict=True))
    ]


def _draw(
    page: Page,
    rows: Sequence[Row],
    asked: "Sequence[Future[Code] | None]",
    view: str,
    jobs: Jobs | None,
) -> None:
    records = []
    for side, column in enumerate(st.columns(len(rows))):
        row, future = rows[side], asked[side]
        with column:
            if not (future and future.done()) or future.cancelled():  # by another viewer
                st.caption("Reading the code…" if future else _AFTER_TIMING)
                continue
            code = code_reader.result(future)
            launched = words(findings.launches(code))
            if launched or row.time_s or not code.notes:  # a call that fails has no time to predict
                st.markdown(f"{launched} {_outcome(row)}")
            for note in code.notes:
                st.caption(as_text(note))
            _VIEWS[view](page, row, code, side)
            records += [_record(row, kernel) for kernel in code.kernels]
            if jobs and code.operators and row.case.device.is_gpu and not row.profile:
                about = "Run it once under torch.profiler, in a process of its own"
                key = f"code profile {side}"
                if st.button("Find PyTorch's kernels", key, about, disabled=jobs.running):
                    jobs.profile_now([row])
                    st.rerun()
    if records:
        origin = Origin("computed", f"Computed for {rows[0].case.device.name}", page.origin.record)
        page.table("Kernels", records, origin=origin)


def show(page: Page, focus: Sequence[Row], jobs: Jobs | None = None) -> None:
    """Opening the section asks for the code, which the page never waits for."""
    state, rows = st.session_state, [row for row in focus if row.status != "unsupported"]
    if not rows:
        return
    if state.get(UNFOLD) and not state.get("code asked"):
        st.button("Read the code", on_click=state.update, args=({"code asked": True},))
        return
    st.html("<style>[class*=st-key-section-Code] code { font-size: 0.78rem; }</style>")
    view = widgets.pick("Show", [*_VIEWS], "code view")
    rows = list({_name(row): row for row in (_pair(rows, view) if rows[1:] else rows)}.values())
    asked = [code_reader.request(row, start=not (jobs and jobs.running)) for row in rows]
    for earlier in state.get("code requests", ()):
        if earlier not in asked:
            earlier.cancel()
    state["code requests"] = futures = [future for future in asked if future]
    redraw_while(
        lambda: not all(future.done() for future in futures),
        lambda: _draw(page, rows, asked, view, jobs),
    )
    if any(future.cancelled() for future in futures):  # by a viewer who shared it
        st.rerun()
    device = rows[0].case.device
    target = "sm_{}{}".format(*device.capability) if device.is_gpu else "this CPU"
    if not device.is_gpu and any(row.status == "unsupported" for row in focus):
        st.caption("For the variants that need a GPU, pick a card under Source in the sidebar.")
    st.caption(
        f"This is the code as installed here, followed without data and compiled for {target}."
        + " The recording may have been made with other versions."
        * (page.source.kind == "recorded")
    )
