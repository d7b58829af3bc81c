"""The wave cliff on fewer SMs, predicted against measured: `python benchmarks/fewer_sms.py`.

The target is an error within 10% at every point, on both sides of the first two cliffs of a fixed
tile.
"""

import statistics

from tabulate import tabulate

from perfcore import sources, units
from perfcore.cli import jobs
from perfcore.costmodel.counts.matmul import Tiling
from perfcore.experiments.matmul import MATMUL
from perfcore.experiments.sms import partition_sizes
from perfcore.hardware import local
from perfcore.hardware.device import Device
from perfcore.results.types import Point

_STEP = 64  # keeps rows on whole cache lines


def _point(device: Device, size: int, sms: int, *variants: str) -> Point:
    params = MATMUL.resolve(dict.fromkeys("mnk", size) | {"sms": sms}, device)
    return Point(MATMUL.name, params, variants)


def _around_cliffs(sms: int) -> list[int]:
    waves = {size: Tiling(size, size, 128, 256, sms).waves for size in range(256, 8192, _STEP)}
    last = [max(size for size in waves if waves[size] <= count) for count in (1, 2)]
    return [size + more for size in last for more in (0, _STEP)]


def _measure(source: sources.LiveSource) -> None:
    jobs.measure_ceilings(source, quiet=True)
    sizes = partition_sizes(source.device)
    points = [
        _point(source.device, size, sms, "triton_128x256", "torch")
        for sms in sizes[len(sizes) // 4 :: max(len(sizes) // 5, 1)]
        for size in _around_cliffs(sms)
    ]
    rows, job = jobs.measure(source, points, MATMUL.name, True, None)
    jobs.raise_if_stopped(job)
    records = [
        {"SMs": row.card.sm_count, "size": row.case.params["m"], "variant": row.variant}
        | {"predicted": units.duration(row.predicted_s), "measured": units.duration(row.time_s)}
        | {"error": units.percent(row.error), "reason": row.reason}
        for row in rows
    ]
    print(source.device.name, dict(source.versions), tabulate(records, "keys"), sep="\n")
    for variant in points[0].variants:
        if errors := [row.error or 0 for row in rows if row.variant == variant and row.time_s]:
            within = f"{sum(error <= 0.1 for error in errors)} of {len(points)} within 10%"
            print(
                f"{variant}: mean {statistics.mean(errors):.1%}, worst {max(errors):.1%}, {within}"
            )


def main() -> None:
    try:
        _measure(sources.live(local.find("cuda")))
    finally:
        sources.shut_down()


if __name__ == "__main__":
    main()
