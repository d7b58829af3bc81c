"""The one place where findings become words, and sizes as they are shown and typed."""

import random

import pytest

from perfcore import units
from perfcore.errors import InputError
from perfcore.experiments.spec import Param, with_labels
from perfcore.findings import Finding, merged_words, words

ELEMENTS = Param("elements", "Elements", 1, "", 2**40)
BYTES = Param("size_bytes", "Bytes", 1, "", 2**40)


def test_a_finding_is_worded_from_its_figures():
    finding = (
        Finding("Decode", "memory", 0.67)
        .with_detail("It moves {moved_bytes} in {kernels:kernel}.", moved_bytes=16e9, kernels=1200)
        .with_change("use {formats:or} weights", 0.204, 0.102, formats=["int8", "fp8"])
    )
    assert (finding.speedup, finding.gain_s) == (2, 0.102)
    assert words(finding, bold=True) == (
        "**Decode is memory-bound** (67% of its time). It moves 16 GB in 1,200 kernels. "
        "Use int8 or fp8 weights: predicted 2.0× faster, from 204 ms to 102 ms."
    )


def test_an_origin_is_named_once_and_braces_in_a_figure_stay_text():
    one = Finding("a", "effect", origin="recorded").with_detail("{subject} is {x}.", x="{y}")
    assert words(one, None, one) == "Recorded: a is {y}. a is {y}."


def test_findings_that_differ_only_in_their_subject_share_a_line():
    found = [Finding("a", "compute"), Finding("b", "memory"), Finding("c", "compute")]
    assert merged_words(found) == ["a and c are compute-bound.", "b is memory-bound."]


@pytest.mark.parametrize(
    ("param", "value", "shown"),
    [
        (ELEMENTS, 2**26, "64 Mi"),
        (ELEMENTS, 131072, "131072"),
        (ELEMENTS, 3 * 10**9, "3 G"),
        (ELEMENTS, 2**26 + 1, "67108865"),
        (BYTES, 128 * 10**6, "128 MB"),
        (BYTES, 3 * 2**19, "1536 KiB"),
        (BYTES, 768, "768 B"),
    ],
)
def test_sizes_are_shown_short(param, value, shown):
    assert param.shown(value) == shown


def test_what_is_shown_can_be_typed():
    chance = random.Random(0)
    for _ in range(500):
        value = chance.randint(1, 999) * chance.choice((2, 10)) ** chance.randint(0, 9)
        for param in (ELEMENTS, BYTES):
            shown = param.shown(value)
            assert param.parse(shown) == param.parse(shown.lower().replace(" ", "")) == value
    assert ELEMENTS.parse("1.5Mi") == 3 * 2**19


@pytest.mark.parametrize("text", ["1.0001k", "4.000", "64 Xi", "Mi", "-1k", "128 MB", "2 Ti", ""])
def test_what_is_no_count_within_the_limits_is_refused(text):
    with pytest.raises(InputError):
        ELEMENTS.parse(text)


def test_a_page_names_a_parameter_by_its_label():
    assert with_labels("size_bytes is 'size_bytes'", [BYTES]) == "Bytes is 'size_bytes'"


def test_a_figure_follows_the_unit_in_its_name():
    names = ("time_s", "read_bytes_per_s", "tokens_per_s", "share", "ratio", "tokens")
    shown = [units.by_name(name, 0.5) for name in names]
    assert shown == ["500 ms", "0.5 B/s", "0.5", "50%", "0.50×", "0.5"]
