"""Everything that is said about one rank's trace, as plain data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from perfcore import units
from perfcore.errors import InputError, quoted
from perfcore.findings import Finding
from perfcore.hardware import catalogue
from perfcore.hardware.catalogue import Datasheet
from perfcore.traces import gaps, module_tree, overhead, prediction, replays, steps, summary, tables
from perfcore.traces.findings import compiling, fusion, gemms, host, layout, optimizers, ranks
from perfcore.traces.findings.base import Ledger, Opportunity
from perfcore.traces.layers import PARTS, Layers
from perfcore.traces.model import Kind, Record, Trace, look_up, named
from perfcore.traces.prediction import Pricer, Projection
from perfcore.traces.roofline import Roofline, roofline
from perfcore.traces.summary import Summary
from perfcore.traces.work import Groups, group_operators

_WORTH_SHARE = 0.002  # of the span, below which a finding is noise
_NOTED_SHARE = 0.1  # of GPU time
_INDUCTOR = re.compile("^triton_")
_GRAPH_NOTE = (
    "CUDA graphs, whose kernels have no shapes, take {} of GPU time. Profile their capture or one "
    "eager run of the same step along with the replays. Or record the step without graphs (in "
    "vLLM, with --enforce-eager), and give that file to perfcore trace as --eager."
)
_COMPILED_NOTE = (
    "Compiled kernels without a formula take {} of GPU time. A recent torch records the arguments "
    "of Inductor's pointwise and reduction kernels. Its matmul and attention templates have no "
    "formula, so compile without max-autotune to have the products priced."
)


@dataclass(frozen=True)
class Report:
    file: str
    label: str  # tells it from the other ranks
    rank: int | None
    device: str | None  # as the trace names it
    own_gpu: str | None  # the catalogue's name for that device
    gpu: str | None  # the card whose roofline is used
    versions: dict[str, str]
    end_s: float
    summary: Summary
    verdict: Finding | None
    step_count: int
    outside_steps_share: float
    ranks: list[Record]
    steps: list[Record]  # of every rank
    gaps: list[Record]
    ops: list[Record]
    ops_by_shape: list[Record]
    kernels: list[Record]
    annotations: list[Record]
    layers: list[Record]
    roofline: Roofline
    roofline_note: str
    projection: Projection
    slower: list[Record]  # than the cost model predicts on the card that it ran on
    findings: list[Opportunity]
    notices: list[str]

    @property
    def heading(self) -> str:
        rank = None if self.rank is None else f"rank {self.rank}"
        return ", ".join(filter(None, (self.file, rank, self.device)))

    @property
    def evidence(self) -> list[Record]:
        return [
            {"finding": finding.kind, **case.record()}
            for finding in self.findings
            for case in finding.evidence
        ]

    @property
    def estimates(self) -> Record:
        """The figures that were not measured, beside the kernel time that was."""
        names = ("profiler_overhead_s", "unprofiled_waiting_for_host_s", "unprofiled_wall_s")
        known = {name: value for name, value in vars(self.projection).items() if value is not None}
        unprofiled = {name: getattr(self.summary, name) for name in names}
        return {"kernel_time_s": self.summary.kernel_time_s} | known | unprofiled

    @property
    def predicted(self) -> Finding | None:
        if self.gpu is None or not (self.roofline.rows or self.gpu != self.own_gpu):
            return None
        if self.projection.predicted_kernel_time_s is None:
            return None
        return self.projection.finding(self.summary.kernel_time_s, catalogue.by_key(self.gpu).label)

    @property
    def coverage(self) -> Finding | None:
        if not self.roofline.rows:
            return None
        found = Finding("The roofline", "coverage").with_detail(
            "{subject} covers {covered_share} of GPU time.",
            covered_share=self.roofline.covered_share,
        )
        if self.gpu is None or (recoverable_s := self.roofline.recoverable_s) is None:
            return found
        return found.with_detail(
            "At the {card}'s datasheet bounds, those operators would save {recoverable_s}, or "
            "{recoverable_share} of GPU time. That is an upper limit, as even tuned kernels stay "
            "short of their bound.",
            card=catalogue.by_key(self.gpu).label,
            recoverable_s=recoverable_s,
            recoverable_share=recoverable_s / self.summary.gpu_time_s,
        )


def _how_to_record(trace: Trace, groups: Groups) -> str:
    """Where much of the time is in graphs or compiled code that no formula reaches."""
    gpu, notes = trace.gpu, []
    has_work = np.array([group.work is not None for group in groups.all], int)
    unknown = (gpu.kind == Kind.KERNEL) & (look_up(has_work, groups.of_gpu_event, 0) == 0)
    replayed, compiled = replays.is_replayed(trace), np.zeros(len(gpu), bool)
    compiled[named(trace, gpu, Kind.KERNEL, _INDUCTOR)] = bool(trace.shapes)
    for which, note in ((replayed, _GRAPH_NOTE), (compiled & ~replayed, _COMPILED_NOTE)):
        share = gpu.duration_ns[unknown & which].sum() / (gpu.duration_ns.sum(dtype=float) or 1)
        notes += [note.format(units.percent(share))] * bool(share > _NOTED_SHARE)
    return " ".join(notes)


def _roofline_note(
    trace: Trace, eager: Trace | None, own: Datasheet | None, sheet: Datasheet | None
) -> str:
    if not len(trace.gpu):
        return "A roofline needs GPU work."
    if not (trace.shapes or (eager and eager.shapes)):
        return "The trace has no shapes. Record it with torch.profiler.profile(record_shapes=True)."
    if sheet is None:
        name = trace.device and trace.device.name
        cause = "Its GPU is not in the catalogue" if name else "The trace does not name its GPU"
        return f"{cause}, so there are rates but no bounds. Choose a card to compare with."
    if sheet != own:
        return f"The bounds are those of the chosen {sheet.label}. The times are the trace's own."
    return ""


def _without_front_ends(traces: Sequence[Trace]) -> tuple[list[Trace], list[str]]:
    """A server such as vLLM also profiles a process that is no rank and never uses the GPU."""
    gpu_ranks = {trace.rank for trace in traces if len(trace.gpu)}
    kept, notices = [], []
    for trace in traces:
        if gpu_ranks and not len(trace.gpu) and trace.rank in {None, *gpu_ranks}:
            notices.append(f"Left out: {quoted(trace.label, 120)} has no GPU work; open it alone.")
        else:
            kept.append(trace)
    return kept, notices


class Run:
    """The traces of one job, a file for each rank."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        traces, self._notices = _without_front_ends(traces)
        numbers = [trace.rank for trace in traces]
        ranked = None not in numbers and len(set(numbers)) == len(numbers)
        if ranked:
            self.traces = {f"rank {t.rank}": t for t in sorted(traces, key=lambda t: t.rank or 0)}
        elif len({trace.label for trace in traces}) == len(traces):
            self.traces = {trace.label: trace for trace in traces}
        else:
            self.traces = {f"{n}: {trace.label}": trace for n, trace in enumerate(traces, 1)}
        self._layers = {label: Layers(trace) for label, trace in self.traces.items()}
        self._gaps = {
            label: gaps.find_gaps(trace, self._layers[label].busy)
            for label, trace in self.traces.items()
        }
        self._unprofiled = {
            label: overhead.without_profiler(trace, self._gaps[label])
            for label, trace in self.traces.items()
        }
        self._summaries: dict[str, Summary] = {}
        self._steps: list[Record] = []
        for label, trace in self.traces.items():
            layers = self._layers[label]
            self._summaries[label] = summary.summarise(
                trace, layers, self._gaps[label], self._unprofiled[label]
            )
            self._steps += [{"trace": label} | step for step in steps.step_rows(trace, layers)]
        self._straggler: list[Opportunity] = []
        if len(traces) > 1:
            self._across_ranks(
                ranked=len(set(numbers) - {None}) + numbers.count(None) == len(traces)
            )

    def _across_ranks(self, *, ranked: bool) -> None:
        collectives = {label: ranks.collectives(trace) for label, trace in self.traces.items()}
        if not ranked:
            self._notices.append("Some files are of the same rank, so no straggler is looked for.")
        elif ranks.matched_ns(collectives).size:
            self._straggler.append(ranks.straggler(collectives, self._summaries))
        else:
            self._notices.append("The files share no collectives, so no straggler is looked for.")
        world_size = max(trace.world_size or 0 for trace in self.traces.values())
        if ranked and world_size > len(self.traces):
            self._notices.append(f"These are {len(self.traces)} of the job's {world_size} ranks.")

    def label_of(self, rank: int | None) -> str:
        """The first trace, or that of a rank."""
        for label, trace in self.traces.items():
            if rank in (None, trace.rank):
                return label
        raise InputError(
            f"no file is of rank {rank}; there is {quoted(', '.join(self.traces), 99)}"
        )

    def _rank_rows(self) -> list[Record]:
        names = ("wall_s", *PARTS, "waiting_for_host_s")
        return [
            {"trace": label, "file": self.traces[label].label, "limit": its.limit}
            | {name: None if its.wall_s is None else getattr(its, name) for name in names}
            for label, its in self._summaries.items()
        ]

    def _findings(self, label: str, groups: Groups, pricer: Pricer | None) -> list[Opportunity]:
        trace, totals, unprofiled = (
            self.traces[label],
            self._summaries[label],
            self._unprofiled[label],
        )
        spare_s = totals.unprofiled_wall_s - unprofiled.host_s
        findings = [
            layout.nchw(trace, groups, pricer, spare_s),
            gemms.misaligned(trace, groups, pricer),
            gemms.plain_fp32(trace, groups, pricer),
            fusion.pointwise_chains(trace, groups),
            fusion.attention_scores(trace, groups),
            optimizers.unfused_adam(trace),
            *host.waits(trace, self._gaps[label], unprofiled.gaps.waiting_ns),
            host.pageable_copies(trace, self._layers[label]),
            *self._straggler,
        ]
        wall_s = totals.wall_s or trace.end_ns / 1e9
        # A gap of seconds, as in a cold start, must not hide what the kernels lose.
        least_s = _WORTH_SHARE * min(wall_s, 5 * totals.gpu_busy_s or wall_s)
        ledger = Ledger(trace.gpu.duration_ns, totals.unprofiled_wall_s or wall_s, least_s)
        for found in sorted(findings, key=lambda found: -found.gain_s):
            ledger.add(found)
        spare_s -= sum(found.gain_s for found in ledger.kept)
        ledger.add(compiling.further_fusion(trace, groups, pricer, ledger.left_ns, spare_s))
        return sorted(ledger.kept, key=lambda found: -found.gain_s)

    def report(self, label: str, gpu: str | None = None, eager: Trace | None = None) -> Report:
        """`gpu` replaces the trace's own card in predictions. Findings keep to one it names.

        `eager` is the same step without CUDA graphs, and lends their kernels its shapes.
        """
        trace, its_summary = self.traces[label], self._summaries[label]
        own = catalogue.identify(trace.device) if trace.device else None
        sheet = catalogue.by_key(gpu) if gpu else own
        ran_on = own if trace.device and trace.device.name else sheet
        groups, idle = group_operators(trace, eager), self._gaps[label]
        here = Pricer(groups, ran_on, ran_on) if ran_on else None
        there = Pricer(groups, sheet, ran_on) if sheet and sheet != ran_on else here
        others = [
            f"{other}: {notice}"
            for other, its in self.traces.items()
            for notice in its.notices
            if notice not in trace.notices
        ]
        return Report(
            trace.label,
            label,
            trace.rank,
            (trace.device and trace.device.name) or None,
            own.key if own else None,
            sheet.key if sheet else None,
            trace.versions,
            trace.end_ns / 1e9,
            its_summary,
            summary.verdict(trace, its_summary),
            len(steps.step_spans(trace)),
            steps.outside_steps_share([s for s in self._steps if s["trace"] == label]),
            self._rank_rows(),
            self._steps,
            gaps.longest(trace, idle),
            tables.operators(trace),
            tables.operators_by_shape(trace),
            tables.kernels(trace),
            tables.annotations(trace),
            module_tree.by_layer(trace),
            roofline(trace, groups, there),
            f"{_roofline_note(trace, eager, own, sheet)} {_how_to_record(trace, groups)}".strip(),
            prediction.projection(trace, groups, here, there),
            prediction.slower_than_predicted(groups, here),
            self._findings(label, groups, here),
            [*trace.notices, *self._notices, *others],
        )
