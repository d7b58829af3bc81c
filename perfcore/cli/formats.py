"""`perfcore formats`: one number in every format."""

import argparse

from tabulate import tabulate

from perfcore.analysis import number_formats
from perfcore.cli import output
from perfcore.findings import words


def formats(arguments: argparse.Namespace) -> None:
    records = number_formats.records(number_formats.parse(arguments.number))
    if arguments.json:
        output.print_json({"number": arguments.number, "rows": records})
        return
    lines = [
        {"format": "", "bits": f"{each['sign']} {each['exponent']} {each['fraction']}"} | shown
        for each, shown in zip(records, number_formats.as_text(records), strict=True)
    ]
    print(tabulate(lines, "keys", disable_numparse=True), end="\n\n")
    print(words(*number_formats.outcomes(records)))
