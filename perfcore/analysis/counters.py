"""Hardware counters beside our counts, and why the two differ."""

from collections.abc import Iterator

from perfcore.analysis.rows import Row
from perfcore.costmodel.counts.access import FETCH_BYTES, SECTOR_BYTES
from perfcore.costmodel.kernels import FusedAttention, Gemm, ImplicitGemm
from perfcore.findings import Finding
from perfcore.hardware import ncu
from perfcore.results.counters import Counters, totals

TOLERANCE = 0.1  # of our count, within which the DRAM bytes agree with it
_SMALL_BYTES = 2**17  # for each kernel: a difference that its code and constants could make
_WIDEST_SECTORS = 16  # of a coalesced request: 32 threads, 16 bytes each
_UNDERFILLED = 0.5  # of the theoretical occupancy
_MOVES_SHARE = 0.08  # of the tensor pipe's cycles, which HFMA2.MMA as a move can take


def why_not_counted(row: Row) -> str | None:
    """Why a row that can be timed has no counters to read."""
    if row.experiment.distributed:
        return "its ranks run in processes of their own"
    if row.cost.launches > ncu.MOST_KERNELS:
        return f"it launches {row.cost.launches:,} kernels, and the limit is {ncu.MOST_KERNELS:,}"
    return None


def expected_tensor_share(row: Row) -> float | None:
    """Its tensor-core FLOPs at the datasheet's peak, over its kernels' predicted time."""
    if not (row.prediction and row.experiment.on_roofline and (sheet := row.card.sheet)):
        return None
    busy_s = sum(
        call.count * call.flops / peak
        for call in row.cost.kernels
        if call.unit != "fp32" and (peak := sheet.peak_flops_per_s.get(call.unit))
    )
    return min(busy_s / row.prediction.kernel_time_s, 1.0) if busy_s else None


def unwritten_bytes(row: Row) -> int:
    """What each kernel stored to L2 that had not reached DRAM at its end. L2 holds no more."""
    held = (
        (kernel.get("l2_written_bytes") or 0) - (kernel.get("dram_written_bytes") or 0)
        for kernel in row.counted_kernels
    )
    return sum(min(max(each, 0), row.card.l2_bytes) for each in held)


def _fewer_bytes(row: Row, read: Counters, gap_bytes: int, slack: float) -> Iterator[Finding]:
    if held_bytes := min(unwritten_bytes(row), gap_bytes):
        said = "{part_bytes} of writes had not left L2 when their kernel ended."
        yield row.case.finding("writes in L2", said, part_bytes=held_bytes)
    left_bytes = gap_bytes - held_bytes
    hit_bytes = min(max((read.l2_read_bytes or 0) - (read.dram_read_bytes or 0), 0), left_bytes)
    if left_bytes > slack and hit_bytes > slack / 2:
        said = "L2 served {part_bytes} of the reads that we count, as they were read before."
        yield row.case.finding("L2 hits", said, part_bytes=hit_bytes)
        left_bytes -= hit_bytes
    if left_bytes > slack:
        said = "The kernels never asked L2 for {part_bytes}: L1 served them, or we count too many."
        yield row.case.finding("not requested", said, part_bytes=left_bytes)


def _more_bytes(row: Row, read: Counters, gap_bytes: int, slack: float) -> Iterator[Finding]:
    kernels = len(row.counted_kernels)
    if gap_bytes < kernels * _SMALL_BYTES:
        said = "A kernel's own code and constants can make a difference this small."
        yield row.case.finding("small", said)
        return
    if read.l2_read_bytes is not None:
        unasked_bytes = min((read.dram_read_bytes or 0) - read.l2_read_bytes, gap_bytes)
        if unasked_bytes > slack / 2:
            said = "No SM asked for {part_bytes} of them: DRAM hands over {fetch_bytes} at a time, "
            said += "so a lone sector of {sector_bytes} brings its neighbour."
            sizes = {"fetch_bytes": FETCH_BYTES, "sector_bytes": SECTOR_BYTES}
            yield row.case.finding("overfetch", said, part_bytes=unasked_bytes, **sizes)
            gap_bytes -= unasked_bytes
    # Which kernels we left out is not known, so they are taken to be the smallest.
    each_bytes = sorted(totals([kernel]).dram_bytes or 0 for kernel in row.counted_kernels)
    extra_bytes = min(sum(each_bytes[: -row.cost.launches]), gap_bytes)
    if extra_bytes > slack / 2:
        said = "It ran {kernels:kernel} where we count {ours}, which adds at least {part_bytes}."
        figures = {"kernels": kernels, "ours": row.cost.launches, "part_bytes": extra_bytes}
        yield row.case.finding("more kernels", said, **figures)
        gap_bytes -= extra_bytes
    if gap_bytes <= slack:
        return
    tiled = (isinstance(c.kernel, Gemm | ImplicitGemm | FusedAttention) for c in row.cost.kernels)
    if any(tiled) or expected_tensor_share(row):
        said = "We count each operand once. Its tiles asked L2 for {l2_read_bytes}, and read from "
        said += "DRAM again what L2 no longer held."
        yield row.case.finding("tiles read again", said, l2_read_bytes=read.l2_read_bytes)
    else:
        said = "We count each byte once, so the kernels pass over some more often, or spill."
        yield row.case.finding("read again", said)


def _byte_findings(row: Row, read: Counters, our_bytes: int | None) -> list[Finding]:
    """The comparison, and then each cause that the other counters show for a difference."""
    if read.dram_bytes is None:
        return [row.case.finding("no DRAM counters", "This card gave no DRAM counters.")]
    figures = {"dram_bytes": read.dram_bytes, "our_bytes": our_bytes}
    if not our_bytes:
        return [row.case.finding("bytes", "DRAM moved {dram_bytes}.", **figures)]
    gap_bytes, slack = read.dram_bytes - our_bytes, TOLERANCE * our_bytes
    said = "DRAM moved {dram_bytes}, {gap_share} " + ("more" if gap_bytes > 0 else "less")
    said += " than our count of {our_bytes}."
    cause = "bytes agree" if abs(gap_bytes) <= slack else "bytes differ"
    found = row.case.finding(cause, said, gap_share=abs(gap_bytes) / our_bytes, **figures)
    if abs(gap_bytes) <= slack:
        return [found]
    causes = _more_bytes if gap_bytes > 0 else _fewer_bytes
    return [found, *causes(row, read, abs(gap_bytes), slack)]


def _kernel_findings(row: Row, read: Counters) -> Iterator[Finding]:
    if (read.sectors_per_request or 0) > _WIDEST_SECTORS + 0.5:
        said = (
            "A warp's load touches {sectors} sectors, where a coalesced one needs at most {most}."
        )
        sectors = read.sectors_per_request
        yield row.case.finding("uncoalesced", said, sectors=sectors, most=_WIDEST_SECTORS)
    achieved, possible = read.achieved_occupancy_share, read.theoretical_occupancy_share
    if achieved and possible and achieved < _UNDERFILLED * possible:
        said = "Occupancy reached {achieved_share} of a possible {possible_share}: the grid is too "
        said += "small to fill the SMs, or its warps end unevenly."
        yield row.case.finding("occupancy", said, achieved_share=achieved, possible_share=possible)
    tensor, expected = read.tensor_core_share, expected_tensor_share(row)
    if tensor is not None and expected and tensor < min(_MOVES_SHARE, expected / 5):
        said = "The tensor cores were idle, although we price this work at their rate."
        yield row.case.finding("no tensor cores", said)
    elif not expected and _MOVES_SHARE / 4 < (tensor or 0) < _MOVES_SHARE:
        said = "The tensor cores' {tensor_share} need not be matrix work, since the compiler also "
        said += "loads constants through their pipe."
        yield row.case.finding("moves", said, tensor_share=tensor)
    if read.main_stall in ncu.STALLS:
        said = "Warps spend {stall_share} of their time waiting for {wait}."
        wait = ncu.STALLS[str(read.main_stall)]
        yield row.case.finding("stall", said, stall_share=read.main_stall_share, wait=wait)


def _our_bytes(row: Row, knows_bytes: bool) -> int | None:
    return row.cost.traffic_bytes if knows_bytes and row.experiment.on_roofline else None


def findings(row: Row, knows_bytes: bool = True) -> list[Finding]:
    """On DRAM's bytes first. A plugin's own may be unknown."""
    if not (read := row.counters):
        return []
    return [*_byte_findings(row, read, _our_bytes(row, knows_bytes)), *_kernel_findings(row, read)]


def record(row: Row, knows_bytes: bool) -> dict[str, object]:
    """A table's line: each of our counts, and beside it the counter."""
    read, sectors = row.counters, row.experiment.sectors_per_request
    counted = read._asdict() if read else {}
    return {
        "variant": row.variant,
        "our_bytes": _our_bytes(row, knows_bytes),
        "dram_bytes": counted.get("dram_bytes"),
        "l2_hit_share": counted.get("l2_hit_share"),
        "our_sectors_per_request": sectors and sectors(row.case),
        "sectors_per_request": counted.get("sectors_per_request"),
        "theoretical_occupancy_share": counted.get("theoretical_occupancy_share"),
        "achieved_occupancy_share": counted.get("achieved_occupancy_share"),
        "our_tensor_core_share": expected_tensor_share(row),
        "tensor_core_share": counted.get("tensor_core_share"),
        "main_stall": counted.get("main_stall"),
    }
