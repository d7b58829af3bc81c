"""NCCL's predicted kernel time, beside timings from nccl-tests that the viewer uploads."""

from functools import partial

import streamlit as st

from perfcore import files, units
from perfcore.costmodel.counts.collectives import COLLECTIVES, Collective
from perfcore.errors import InputError
from perfcore.experiments.collectives import link_of
from perfcore.experiments.sweeps import doublings
from perfcore.hardware import catalogue
from perfcore.results import nccl_tests
from perfcore.results.nccl_tests import Timed
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import Axis
from perfcore.ui.experiment_view import variant_colours_of
from perfcore.ui.frame import uploads
from perfcore.ui.frame.messages import as_text
from perfcore.ui.frame.view import View

_HELD = "nccl.files"
_MOST_FILES, _MOST_POINTS = 12, 2000
_AXES = (Axis("Tensor size", log=True, unit="B"), Axis("Time", log=True, unit="s"))
_HELP = (
    "What all_reduce_perf and its siblings print, or a CSV file with the columns gpu, collective, "
    "ranks, size_bytes and time_s. Keep an older log's test in its name, as in all_gather.txt"
)


def _take(held: dict[str, list[Timed]], given: list[uploads.File]) -> None:
    for name, data in given:
        spelt = name.lower().replace("-", "_").replace("alltoall", "all_to_all")
        named = next((each for each in COLLECTIVES if each in spelt), "all_reduce")
        try:
            if len(held.keys() | {name}) > _MOST_FILES:
                raise InputError(f"the page holds {_MOST_FILES} files at most")
            held[name] = nccl_tests.parse(files.text_of(data, nccl_tests.MAX_BYTES), named)
        except InputError as error:
            uploads.refuse("nccl", InputError(f"cannot read {name}: {error}"))


def _uploaded() -> list[Timed]:
    held: dict[str, list[Timed]] = st.session_state.setdefault(_HELD, {})
    here = st.container()  # results are drawn in a fragment, which cannot write to the sidebar
    uploads.box(
        "nccl",
        "Output of nccl-tests, to draw beside the prediction",
        partial(_take, held),
        limit_bytes=nccl_tests.MAX_BYTES,
        several=True,
        help=_HELP,
        where=here,
    )
    uploads.held("nccl", {name: partial(held.__delitem__, name) for name in held}, here)
    return [timed for timings in held.values() for timed in timings]


def _key(gpu: str) -> str:
    try:
        return catalogue.by_key(gpu).key
    except InputError:
        return gpu


def show(view: View) -> None:
    case, card = view.focus[0].case, view.focus[0].card
    ranks, colours = case.params["ranks"], variant_colours_of(view)
    if not case.device.is_gpu or ranks == 1:
        st.caption("NCCL's own time needs a GPU under Source, and two ranks or more.")
        return
    links = {row.variant: link_of(row.case, card) for row in view.focus}
    uploaded = _uploaded()
    cards = {gpu: _key(gpu) for gpu in list(dict.fromkeys(t.gpu for t in uploaded))[:100]}
    ours = ("", card.sheet.key if card.sheet else case.device.name)
    timings = [
        timed
        for timed in uploaded
        if timed.call.name in links and timed.call.ranks == ranks and cards.get(timed.gpu) in ours
    ][:_MOST_POINTS]

    marks, errors = [], []
    for name, link in links.items():
        for size in doublings(2**9, 2**30):
            call, spread = Collective(name, size, ranks), link.spread(ranks)
            time_s = link.timing(call).time_s
            band = {"low": time_s / spread, "high": time_s * spread}
            marks.append(plots.point(name, size, time_s, link.formula(call), "predicted", **band))
    for _, call, time_s in timings:
        tip = f"{call.name} of {units.size(call.tensor_bytes)}: {units.duration(time_s)}"
        marks.append(plots.point(call.name, call.tensor_bytes, time_s, tip, "measured"))
        errors.append(abs(links[call.name].timing(call).time_s / time_s - 1))
    title = f"NCCL's kernel time on {ranks:,} ranks, without Python's call"
    key = "Lines: predicted, with the 90% range." + " Points: your files." * bool(timings)
    origin = f"Predicted from {link.origin}"
    shown = {name: colours[name] for name in links}
    view.chart(plots.curves(title, key, _AXES, shown, marks, origin=origin))
    if errors:
        st.markdown(
            f"The prediction misses your {units.count(len(errors), 'timing')} by "
            f"**{units.percent(sum(errors) / len(errors))}** on average, and by "
            f"{units.percent(max(errors))} at worst."
        )
    elif uploaded:
        gpu, call, _ = uploaded[0]
        st.info(
            "Your files have no timing of this card, these collectives and this number of ranks. "
            f"The first is of {call.name} on {call.ranks:,} ranks of {as_text(gpu or 'a card')}."
        )
