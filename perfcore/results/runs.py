"""A run: measurements that belong together, wherever they are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from itertools import starmap
from sys import intern
from typing import Any, NamedTuple

from perfcore import __version__
from perfcore.errors import InputError
from perfcore.escapes import printable
from perfcore.results import export
from perfcore.results.counters import Counters
from perfcore.results.types import Measurement, Params, Profile
from perfcore.tabular import column_name

# The columns of a run file's table that are not parameters.
_READINGS: tuple[str, ...] = (
    "result_deviation",
    "latency_cycles",
    "memory_bytes",
    "clock_hz",
    "power_w",
    "energy_j",
)
_READINGS += tuple(f"{name}_bytes_per_s" for name in ("read", "useful", "copy", "bus"))
COLUMNS = frozenset(
    {
        *Measurement.__dataclass_fields__,
        *("flops", "traffic_bytes", "roofline_s", "error", "family", "predicted_memory_bytes"),
        *("predicted_s", "predicted_low_s", "predicted_high_s", "predicted_basis"),
        *("predicted_kernel_time_s", "predicted_kernel_low_s", "predicted_kernel_high_s"),
        *(prefix + name for name in _READINGS for prefix in ("", "predicted_")),
        *("flops_origin", "traffic_origin"),
        *("launches", "kernels", "grids", "profile_failure", "counters_failure"),
        *(f"counted_{name}" for name in Counters._fields),
        *("source", "device", "versions", "predictions", "settings", "created_at"),
    }
)
# Of a run file. The largest sweep that `perfcore run` accepts is within both.
MAX_ROWS, MAX_BYTES = 200_000, 10**9
PARAM_PREFIX = "params."  # for a parameter that has the name of one of them


class Case(NamedTuple):
    """What two runs must share to be compared. It is all lower-case text, as a CSV has no types."""

    experiment: str
    variant: str
    params: tuple[tuple[str, str], ...]  # sorted; a set would take nine times the memory
    load: str


def _spelled(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).lower()


@lru_cache(maxsize=4096, typed=True)  # so that cases share what they have in common
def _setting(name: str, value: Any) -> tuple[str, str]:
    return column_name(name), _spelled(value)


def case_of(result: Measurement | Profile) -> Case:
    params = tuple(sorted(starmap(_setting, result.params.items())))
    load = result.load if isinstance(result, Measurement) else ""
    return Case(intern(result.experiment.lower()), intern(result.variant.lower()), params, load)


def params_text(params: Params) -> str:
    return " ".join(f"{name}={printable(_spelled(value))}" for name, value in params.items())


@dataclass(frozen=True)
class Run:
    """What a list of runs shows. `kind` is stored, combined, imported, recorded, file or upload."""

    id: str
    name: str
    kind: str
    device: Mapping[str, Any]  # from a CSV, only its name
    versions: Mapping[str, str]
    perfcore_version: str
    started_at: str
    counts: Mapping[str, int]  # of measurements, by experiment
    origin: str = ""  # the file that it was imported from, or the runs that it combines

    @property
    def device_name(self) -> str:
        return str(self.device.get("name") or "an unnamed device")

    @property
    def when(self) -> str:
        return self.started_at[:16].replace("T", " ")

    @property
    def size(self) -> int:
        return sum(self.counts.values())

    @property
    def title(self) -> str:
        if self.kind in ("recorded", "file", "upload"):
            return f"{self.name} ({self.kind})"
        if self.kind == "combined":
            return f"{self.id} (combined)"
        named = f"{self.id}, {self.name}" if self.name else self.id
        return f"run {named} ({self.kind})"

    @property
    def description(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        facts = (self.device_name, self.when and f"{self.when} UTC", versions)
        return "; ".join(filter(None, facts))

    def record(self) -> dict[str, Any]:
        return asdict(self)

    def listed(self) -> dict[str, Any]:
        """Its line in a list of runs."""
        return {
            "id": self.id,
            "name": self.name or self.origin,
            "kind": self.kind,
            "started (UTC)": self.when,
            "device": printable(self.device_name, 28),
            "torch": self.versions.get("torch", ""),
            "rows": self.size,
            "experiments": printable(", ".join(self.counts)),
        }


@dataclass(frozen=True)
class Contents:
    run: Run
    measurements: Sequence[Measurement]  # a case comes once for each time that it was measured
    profiles: Mapping[Case, Profile] = field(default_factory=dict)  # without their traces
    notes: Sequence[str] = ()
    from_table: bool = False  # so a column that was added by hand may pass for a parameter

    def profile(self, measurement: Measurement) -> Profile | None:
        if not self.profiles:
            return None
        return self.profiles.get(case_of(measurement)._replace(load=""))

    def exported(self, ending: str) -> str:
        """As a run file that can be read again. `ending` is csv, md or json."""
        if len(self.measurements) > MAX_ROWS:
            raise InputError(
                f"{self.run.title} has {len(self.measurements):,} rows, and a run file can hold "
                f"{MAX_ROWS:,}; export the runs that it combines one by one"
            )
        if flat := export.FLAT.get(ending):
            return flat(self.records(), self.provenance())
        return export.to_json(self.rows(), self.provenance())

    def provenance(self) -> dict[str, Any]:
        run = self.run
        return {
            "experiment": ",".join(run.counts),
            "name": run.name,
            "source": run.kind,
            "device": {**run.device, "name": run.device_name},
            "perfcore_version": run.perfcore_version or __version__,
            "versions": dict(run.versions),
            "settings": {},
            "created_at": run.started_at,
        }

    def rows(self) -> list[dict[str, Any]]:
        """As a JSON run file has them, without predictions."""
        return [
            vars(measurement)
            | {
                "launches": len(profile.kernels) if profile else None,
                "kernels": profile.kernels if profile else None,
                "grids": profile.grids if profile else None,
            }
            for measurement in self.measurements
            for profile in [self.profile(measurement)]
        ]

    def records(self) -> list[dict[str, Any]]:
        """As a table: a column for each parameter of any experiment, and nothing nested."""
        names = dict.fromkeys(name for each in self.measurements for name in each.params)
        columns = {n: PARAM_PREFIX + n if column_name(n) in COLUMNS else n for n in names}
        nested = ("params", "details", "kernels", "grids")
        return [
            {"experiment": row["experiment"], "variant": row["variant"]}
            | {column: row["params"].get(name) for name, column in columns.items()}
            | {name: value for name, value in row.items() if name not in nested}
            for row in self.rows()
        ]
