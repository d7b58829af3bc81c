"""Time random operators on this card, for the fit: `python scripts/time_operators.py FILE`.

Keep FILE as timings/operators/GPU-NAME.json.gz, where scripts/fit_operators.py finds it. Its name
seeds the draw, so give each file another. `--kinds` draws only some kinds of case. With `--traces`,
the file is made from existing profiles.

Each case runs once after L2 is flushed and once more at once, as a network's operators find some
of their inputs there. A time is the mean of its kernels' summed durations in the profile.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from perfcore import files
from perfcore.costmodel.aten.call import Argument, Tensor
from perfcore.hardware import catalogue
from perfcore.traces import reader
from perfcore.traces.model import Trace
from perfcore.traces.work import Trait, element_bytes, group_operators, unit_of

_CASES_IN_A_TRACE = 750  # about 80 MB
_MOST_OF_AN_OPERATOR = 900  # making the cases' inputs repeats a few operators endlessly
_FLUSHED_BYTES = 2**27
# The methods that draw a case, and how often each is drawn. `detection` needs torchvision.
KINDS = {"convolution": 35, "batch_norm": 7, "layer_norm": 5, "group_norm": 4, "pooling": 6}
KINDS |= {"reduction": 6, "softmax": 5, "lookup": 3, "copy": 7, "pointwise": 10, "optimizer": 1}
KINDS |= {"linear": 7, "attention": 4, "other_convolution": 14, "recurrent": 2, "sorting": 5}
KINDS |= {"scan": 3, "fourier": 2, "resampling": 6, "scattering": 6, "one_pass": 7, "batched": 4}
KINDS |= {"joining": 2, "flash_dropout": 1, "detection": 1}


def case(seed: str, kinds: Sequence[str]) -> Callable[[], Any]:
    """The same seed gives the same case, on the default device."""
    from rare_operator_cases import RareDraw

    draw = RareDraw(seed)
    (kind,) = draw.choices(kinds, [KINDS[kind] for kind in kinds])
    run: Callable[[], Any] = getattr(draw, kind)()
    return run


def profiled(seeds: Sequence[str], kinds: Sequence[str], device: str = "cuda") -> Trace:
    import torch
    from torch.profiler import profile

    with torch.device(device), torch.autograd.set_multithreading_enabled(False):
        flush = torch.empty(_FLUSHED_BYTES, dtype=torch.uint8)
        for seed in seeds:  # libraries load and choose their kernels on the first call
            case(seed, kinds)()
        with profile(record_shapes=True) as profiler:
            for seed in seeds:
                run = case(seed, kinds)
                flush.zero_()
                run()
                run()
            flush[0].item()  # waits for the card
    with TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        return reader.read_path(Path(folder, "trace.json"))


def _plain(argument: Argument) -> Any:
    if isinstance(argument, Tensor):
        return {"tensor": [argument.sizes, argument.dtype, argument.strides]}
    return [*map(_plain, argument)] if isinstance(argument, list) else argument


def rows_of(trace: Trace) -> Iterator[dict[str, Any]]:
    sheet = catalogue.identify(trace.device) if trace.device else None
    for group in group_operators(trace).all:
        if group.call and [] not in group.call.arguments and Trait.HOST_COPY not in group.traits:
            yield {
                "name": group.name,
                "arguments": [*map(_plain, group.call.arguments)],
                "element_bytes": element_bytes(group.kernel),
                "tf32": bool(group.work and unit_of(group, group.work, sheet) == "tf32"),
                "time_s": float(f"{group.time_s / group.calls:.4g}"),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--cases", type=int, default=6000)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=[*KINDS][:-1])
    parser.add_argument("--traces", type=Path, nargs="+", default=())
    given = parser.parse_args()
    files.check_destination(given.file)
    seeds = [f"{given.file.name} {index}" for index in range(given.cases)]
    parts = (seeds[at : at + _CASES_IN_A_TRACE] for at in range(0, len(seeds), _CASES_IN_A_TRACE))
    by_name = defaultdict(list)
    fresh = (profiled(part, given.kinds) for part in parts)
    for trace in map(reader.read_path, given.traces) if given.traces else fresh:
        for row in rows_of(trace):
            by_name[row["name"]].append(row)
    rows = []
    for name, own in sorted(by_name.items()):
        plenty = len(own) > _MOST_OF_AN_OPERATOR and not ("conv" in name or "copy" in name)
        rows += Random(name).sample(own, _MOST_OF_AN_OPERATOR) if plenty else own
    assert trace.device, "the traces name no GPU"
    document = {"device": asdict(trace.device), "versions": trace.versions, "rows": rows}
    files.write(given.file, json.dumps(document, separators=(",", ":")))
    print(f"kept {len(rows):,} timings in {given.file}")


if __name__ == "__main__":
    main()
