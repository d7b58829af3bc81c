"""Floating-point formats: how each stores a number, and the error that its rounding causes."""

import math
from fractions import Fraction
from statistics import NormalDist
from typing import NamedTuple

# A rounding error is uniform over one step. Between 2ᵉ and 2ᵉ⁺¹, 4ᵉ averages 3/(8 ln 2) of x².
_ERROR_PER_STEP = math.sqrt(3 / (8 * math.log(2)) / 12)


class Format(NamedTuple):
    exponent_bits: int
    fraction_bits: int
    has_infinity: bool = True  # E4M3 spends its top exponent on numbers, and one pattern on NaN

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def epsilon(self) -> float:
        """The step from 1 to the next number."""
        return 2.0**-self.fraction_bits

    @property
    def largest(self) -> float:
        if self.has_infinity:
            return (2 - self.epsilon) * 2.0**self.bias
        return (2 - 2 * self.epsilon) * 2.0 ** (self.bias + 1)

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def smallest(self) -> float:
        return self.smallest_normal * self.epsilon

    @property
    def rounding_error(self) -> float:
        """The relative error, as a root mean square, of values that span several powers of two."""
        return _ERROR_PER_STEP * self.epsilon


FORMATS = {
    "fp32": Format(8, 23),
    "tf32": Format(8, 10),
    "fp16": Format(5, 10),
    "bf16": Format(8, 7),
    "fp8_e4m3": Format(4, 3, has_infinity=False),
    "fp8_e5m2": Format(5, 2),
}


class Stored(NamedTuple):
    sign: str  # these three are bits
    exponent: str
    fraction: str
    value: float
    step: float | None  # to the next number away from zero
    outcome: str  # exact, rounded, subnormal, underflow, overflow or special


def store(number: Fraction | float, form: Format) -> Stored:
    """Round to nearest, ties to even. Without an infinity, an overflow gives NaN."""
    negative = math.copysign(1, number) < 0 if isinstance(number, float) else number < 0

    def stored(code: int, value: float, step: float | None, outcome: str) -> Stored:
        bits, cut = f"{code:0{form.exponent_bits + form.fraction_bits}b}", form.exponent_bits
        value = -value if negative else value
        return Stored(str(int(negative)), bits[:cut], bits[cut:], value, step, outcome)

    def beyond(outcome: str, is_nan: bool = False) -> Stored:
        top = (1 << form.exponent_bits) - 1 << form.fraction_bits
        if is_nan or not form.has_infinity:
            return stored(top | (1 << form.fraction_bits) - 1, math.nan, None, outcome)
        return stored(top, math.inf, None, outcome)

    if isinstance(number, float) and not math.isfinite(number):
        return beyond("special", math.isnan(number))
    size = abs(Fraction(number))
    power = size.numerator.bit_length() - size.denominator.bit_length()
    power = max(power - (size < Fraction(2) ** power), 1 - form.bias) if size else 1 - form.bias
    step = Fraction(2) ** (power - form.fraction_bits)
    steps = round(size / step)
    if (value := steps * step) > form.largest:
        return beyond("overflow")
    outcome = "subnormal" if value < form.smallest_normal else "rounded"
    outcome = "exact" if value == size else outcome if value else "underflow"
    # The leading 1 of `steps` carries into the exponent, also where rounding has doubled it.
    code = (power + form.bias - 1 << form.fraction_bits) + steps
    carried = steps >> form.fraction_bits + 1
    return stored(code, float(value), float(step * (1 + carried)), outcome)


def integer_error(bits: int, group: int) -> float:
    """The relative error of normal weights, each group scaled so that its largest just fits."""
    # The root mean square of that largest, by the midpoints of its distribution.
    shares = [(point + 0.5) / 64 for point in range(64)]
    squares = [NormalDist().inv_cdf((1 + share ** (1 / group)) / 2) ** 2 for share in shares]
    step = math.sqrt(sum(squares) / len(squares)) / ((1 << bits - 1) - 1)
    return step * math.sqrt((1 - 1 / group) / 12)


def product_error(inputs: tuple[float, float], k: int, result: Format) -> float:
    """A matmul's relative error, from that of each input, an fp32 running sum and the result."""
    summing = FORMATS["fp32"].rounding_error * math.sqrt(k / 2)
    return math.hypot(*inputs, summing, result.rounding_error)


def stall(accumulator: Format) -> int:
    """The sum at which a step is 2, so that adding a number below 1 changes nothing."""
    return 1 << accumulator.fraction_bits + 1


def running_sum_error(length: int, accumulator: Format) -> float:
    """The relative error of a sum of numbers that are uniform from 0 to 1."""
    exact, variance, start = length / 2, 0.0, 0.25
    while start < min(exact, stall(accumulator)):  # one power of two at a time
        step, additions = start * accumulator.epsilon, 2 * (min(2 * start, exact) - start)
        variance += additions * step**2 / 12
        start *= 2
    return math.hypot(math.sqrt(variance), max(exact - stall(accumulator), 0)) / exact
