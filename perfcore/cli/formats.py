"""`perfcore formats`: one number in every format."""

import argparse
import json

from tabulate import tabulate

from perfcore.analysis import number_formats
from perfcore.findings import words
from perfcore.results.export import FORMAT_VERSION


def formats(arguments: argparse.Namespace) -> None:
    records = number_formats.records(number_formats.parse(arguments.number))
    if arguments.json:
        document = {"format_version": FORMAT_VERSION, "number": arguments.number, "rows": records}
        print(json.dumps(document, indent=1))
        return
    lines = [
        {"format": "", "bits": f"{each['sign']} {each['exponent']} {each['fraction']}"} | shown
        for each, shown in zip(records, number_formats.as_text(records), strict=True)
    ]
    print(tabulate(lines, "keys", disable_numparse=True), end="\n\n")
    print(words(*number_formats.outcomes(records)))
