"""A card's settings and error counts, from NVML. Whatever it does not report is None."""

from dataclasses import dataclass

import pynvml

from perfcore.hardware.device import Device
from perfcore.hardware.nvml import ask, handles, watts


@dataclass(frozen=True)
class Condition:
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    slowdown_temperature_c: int | None = None
    ecc_enabled: bool | None = None
    corrected_errors: int | None = None  # since the driver was loaded
    uncorrected_errors: int | None = None
    lifetime_uncorrected_errors: int | None = None
    remapped_rows: int | None = None  # from Ampere on
    retired_pages: int | None = None  # before it
    repair_pending: bool | None = None  # either of those waits for a reset
    remapping_failed: bool | None = None
    pcie_generation: int | None = None  # an idle card slows its link
    max_pcie_generation: int | None = None
    pcie_lanes: int | None = None
    max_pcie_lanes: int | None = None
    mig_enabled: bool | None = None

    @property
    def power_limit_lowered(self) -> bool:
        limit_w, default_w = self.power_limit_w, self.default_power_limit_w
        return bool(limit_w and default_w and round(limit_w) < round(default_w))


def read(device: Device) -> Condition | None:
    """None where NVML does not know the card."""
    if (found := handles(device)) is None:
        return None
    card = found.card
    corrected = pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    ecc, mig = ask("EccMode", card), ask("MigMode", card)  # each is (current, after a reset)
    rows = ask("RemappedRows", card)  # corrected, uncorrected, pending, failed
    causes = range(pynvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
    pages = [each for cause in causes if (each := ask("RetiredPages", card, cause)) is not None]
    pending = rows[2] if rows else ask("RetiredPagesPendingStatus", card)
    return Condition(
        watts("EnforcedPowerLimit", card),
        watts("PowerManagementDefaultLimit", card),
        ask("TemperatureThreshold", card, pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN),
        bool(ecc[0]) if ecc else None,
        ask("TotalEccErrors", card, corrected, pynvml.NVML_VOLATILE_ECC),
        ask("TotalEccErrors", card, uncorrected, pynvml.NVML_VOLATILE_ECC),
        ask("TotalEccErrors", card, uncorrected, pynvml.NVML_AGGREGATE_ECC),
        rows[0] + rows[1] if rows else None,
        sum(map(len, pages)) if pages else None,
        None if pending is None else bool(pending),
        bool(rows[3]) if rows else None,
        ask("CurrPcieLinkGeneration", card),
        ask("MaxPcieLinkGeneration", card),
        ask("CurrPcieLinkWidth", card),
        ask("MaxPcieLinkWidth", card),
        bool(mig[0]) if mig else None,
    )
