"""A setting whose number need not be whole, such as a rate or a price."""

from dataclasses import dataclass

from perfcore.errors import InputError, quoted
from perfcore.experiments.spec import Param


@dataclass(frozen=True)
class Fractional(Param):
    """A number from `low` to `high` that need not be whole."""

    def parse(self, value: object) -> float:
        try:
            if self.low <= (number := float(str(value))) <= self.high:
                return number
        except ValueError:
            pass
        raise InputError(
            f"{self.name} must be a number from {self.low} to {self.high}, got {quoted(value)}"
        )

    def shown(self, value: object) -> str:
        return f"{float(str(value)):.12g}"
