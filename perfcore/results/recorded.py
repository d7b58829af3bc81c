"""Run files that `perfcore run --out` wrote on real cards, shipped for browsing without one."""

import gzip
import json
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from perfcore.hardware.device import Device
from perfcore.results.types import Measurement, Profile, ResultKey, launch_shapes

FOLDER = Path(__file__).with_name("recordings")


@dataclass(frozen=True)
class Recording:
    device: Device
    versions: dict[str, str]
    date: str
    measurements: dict[ResultKey, Measurement]
    profiles: dict[ResultKey, Profile]


def recorded_gpus() -> list[str]:
    return sorted(path.parent.name for path in FOLDER.glob("*/ceilings.json.gz"))


def has(gpu: str, experiment: str) -> bool:
    return (FOLDER / gpu / f"{experiment}.json.gz").exists()


def holders(experiment: str) -> list[str]:
    return [gpu for gpu in recorded_gpus() if has(gpu, experiment)]


def files(gpu: str) -> list[Path]:
    """One for each experiment. The accuracy cases are random, so no other run shares them."""
    return sorted(set((FOLDER / gpu).glob("*.json.gz")) - {FOLDER / gpu / "accuracy.json.gz"})


def _measurement(experiment: str, row: dict[str, Any]) -> Measurement:
    names = [field.name for field in fields(Measurement) if field.name != "experiment"]
    return Measurement(experiment, **{name: row[name] for name in names if name in row})


def _document(gpu: str, name: str) -> Any:
    path = FOLDER / gpu / f"{name}.json.gz"
    return json.loads(gzip.decompress(path.read_bytes())) if has(gpu, name) else None


def _recording(document: dict[str, Any]) -> Recording:
    experiment, measurements, profiles = document["experiment"], [], []
    for row in document["rows"]:
        if row["measured_at"] is not None:
            measurements.append(_measurement(experiment, row))
        if row["kernels"] is not None:
            trace = json.dumps(row["trace"]) if "trace" in row else None
            case = (experiment, row["variant"], row["params"], row["kernels"])
            blocks = launch_shapes(row["trace"])[1] if trace else row.get("blocks")
            shapes = {"grids": row.get("grids"), "blocks": blocks}
            profiles.append(Profile(*case, trace, row.get("key_averages"), **shapes))
        if counters := row.get("counters"):
            launches = counters["kernels"]
            profiles.append(Profile(experiment, row["variant"], row["params"], counters=launches))
    device = document["device"] | {"capability": tuple(document["device"]["capability"])}
    return Recording(
        Device(**device),
        document["versions"],
        document["created_at"][:10],
        {measurement.key: measurement for measurement in measurements},
        {profile.key: profile for profile in profiles},
    )


@cache
def load(gpu: str, experiment: str) -> Recording | None:
    return _recording(document) if (document := _document(gpu, experiment)) else None


@cache
def variants(gpu: str, experiment: str) -> frozenset[str]:
    found = load(gpu, experiment)
    return frozenset(each.variant for each in found.measurements.values()) if found else frozenset()


def counted_on(experiment: str) -> list[str]:
    """The cards whose recording of it holds hardware counters."""
    found = {gpu: each for gpu in recorded_gpus() if (each := load(gpu, experiment))}
    return [gpu for gpu, each in found.items() if any(p.counters for p in each.profiles.values())]


@cache
def accuracy_cases(gpu: str) -> list[tuple[str, Measurement]]:
    """What `perfcore accuracy` measured on that card, each with its family."""
    rows = document["rows"] if (document := _document(gpu, "accuracy")) else []
    return [(row["family"], _measurement(row["experiment"], row)) for row in rows if row["time_s"]]
