"""Number formats against torch's own casts, and the command that shows them."""

import json
import math
import random
from fractions import Fraction

import pytest
import torch

from perfcore.analysis.number_formats import outcomes, parse, records
from perfcore.cli.main import main
from perfcore.costmodel.counts.formats import FORMATS, integer_error, store
from perfcore.errors import InputError
from perfcore.kernels.quantize import quantize

DTYPES = {
    "fp32": (torch.float32, torch.int32),
    "fp16": (torch.float16, torch.int16),
    "bf16": (torch.bfloat16, torch.int16),
    "fp8_e4m3": (torch.float8_e4m3fn, torch.int8),
    "fp8_e5m2": (torch.float8_e5m2, torch.int8),
}


@pytest.mark.parametrize("name", DTYPES)
def test_bits_and_values_are_torchs(name):
    form, (dtype, integer), rng = FORMATS[name], DTYPES[name], random.Random(0)
    info = torch.finfo(dtype)
    assert (form.largest, form.smallest_normal, form.epsilon) == (info.max, info.tiny, info.eps)
    powers = math.log2(form.smallest) - 3, math.log2(form.largest)
    numbers = [rng.choice((1, -1)) * 2 ** rng.uniform(*powers) for _ in range(2000)]
    ties = [1 + form.epsilon / 2, 1 + 3 * form.epsilon / 2, 2 - form.epsilon / 2, form.smallest / 2]
    given = torch.tensor([*numbers, *ties, 0.0, -0.0, form.largest], dtype=torch.float64)
    given = given if name == "fp32" else given.float()  # torch narrows fp64 in two roundings
    cast = given.to(dtype)
    for number, value, code in zip(
        given.tolist(), cast.double().tolist(), cast.view(integer).tolist(), strict=True
    ):
        stored = store(number, form)
        bits = f"{code % 2**info.bits:0{info.bits}b}"
        assert (stored.value, stored.sign + stored.exponent + stored.fraction) == (value, bits)


@pytest.mark.parametrize(
    ("text", "name", "value", "outcome"),
    [
        ("1e-8", "fp16", "0.0", "underflow"),
        ("1e-8", "bf16", "1.0011717677116394e-08", "rounded"),
        ("1e-6", "fp16", "1.0132789611816406e-06", "subnormal"),
        ("65519.9", "fp16", "65504.0", "rounded"),
        ("65520", "fp16", "inf", "overflow"),
        ("−1E999", "fp32", "-inf", "overflow"),
        ("465", "fp8_e4m3", "nan", "overflow"),
        ("257", "bf16", "256.0", "rounded"),
        ("2049", "tf32", "2048.0", "rounded"),
        ("1e30", "tf32", "1.0002555517425873e+30", "rounded"),
        (" -0 ", "fp16", "-0.0", "exact"),
        ("3/4", "fp8_e5m2", "0.75", "exact"),
        ("-Inf", "fp8_e5m2", "-inf", "special"),
        ("257.00000000000000000001", "bf16", "258.0", "rounded"),
    ],
)
def test_what_becomes_of_a_number(text, name, value, outcome):
    found = records(parse(text))
    (own,) = (record for record in found if record["format"] == name)
    assert own["value"] == value
    assert own["outcome"] == outcome and own["sign"] == str(int(value.startswith("-")))
    assert outcome in [each.cause for each in outcomes(found)]
    assert json.dumps(found, allow_nan=False)


def test_a_step_doubles_where_rounding_carries():
    assert store(Fraction(511, 2), FORMATS["bf16"])[3:5] == (256, 2)


@pytest.mark.parametrize("text", ["", "0,1", "1/0", "1e99999999", "--1", "0x10", "<b>", "1" * 101])
def test_what_is_not_a_number_is_refused(text):
    with pytest.raises(InputError, match="number"):
        parse(text)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_error_of_integer_weights(bits):
    weight = torch.randn(256, 1024)
    error = (quantize(weight, bits).dequantize() - weight).norm() / weight.norm()
    assert integer_error(bits, 128) == pytest.approx(error.item(), rel=0.02)


def test_the_command(capsys):
    assert main(["formats", "1e-8"]) == 0
    assert "too small for fp16" in capsys.readouterr().out
    assert main(["formats", "--json", "--", "-1e-8"]) == 0
    assert [row["format"] for row in json.loads(capsys.readouterr().out)["rows"]] == list(FORMATS)
    assert main(["formats", "ten"]) == 2
