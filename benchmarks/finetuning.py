"""Training plans against measured steps, and their speed: `python benchmarks/finetuning.py FILE`.

FILE is JSON with a `device`, and `rows` of a preset `model`, its `params`, `time_s`,
`peak_memory_bytes` and perhaps `trainable_parameters`. `--hooks` times what a checkpoint's
saved-tensor hooks cost this machine's Python, on a model too small for its kernels to matter.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import mean
from typing import Any

from tabulate import tabulate

import perfcore
from perfcore.hardware import catalogue
from perfcore.llm.configs.describe import describe
from perfcore.llm.training.passes import segments
from perfcore.llm.training.setup import Setup, Style

TIMED = ("llama-3.1-8b", "llama-3.1-70b", "llama-3.1-405b", "qwen3.5-27b", "deepseek-v3")
TINY = {"model_type": "llama", "num_hidden_layers": 16, "hidden_size": 8, "vocab_size": 8}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 8}


def _errors(step: dict[str, Any], gpu: str) -> dict[str, Any]:
    (row,) = perfcore.train(step["model"], gpu=gpu, **step["params"]).rows
    counted = row["trainable_parameters"]
    return {
        "step": " ".join([step["model"], *(f"{n}={v}" for n, v in step["params"].items())]),
        "memory": row["predicted_memory_bytes"] / step["peak_memory_bytes"] - 1,
        "time": row["predicted_s"] / step["time_s"] - 1,
        "trainable": "exact" if step.get("trainable_parameters", counted) == counted else "WRONG",
    }


def accuracy(path: Path) -> None:
    measured = json.loads(path.read_text())
    errors = [_errors(step, catalogue.key_for(measured["device"])) for step in measured["rows"]]
    print(tabulate(errors, "keys", floatfmt="+.2%"))
    for name in ("memory", "time"):
        sizes = [abs(each[name]) for each in errors]
        print(f"{name}: mean {mean(sizes):.2%}, worst {max(sizes):.2%}")


def _cpu_s(model: str, **settings: Any) -> float:
    start_s = time.process_time()
    perfcore.train(model, gpu="h100-sxm", **settings)
    return time.process_time() - start_s


def speed() -> None:
    """Each has a sequence length of its own, so that nothing is cached."""
    _cpu_s("gpt2")
    times_s = [
        {"model": model, "a step (0.3 s)": _cpu_s(model, seq=3000)}
        | {"QLoRA (0.3 s)": _cpu_s(model, seq=3001, lora_rank=8, base="nf4", compiled=True)}
        | {"a ranking (5 s)": _cpu_s(model, seq=3002, rank=True)}
        for model in TIMED
    ]
    print(tabulate(times_s, "keys", floatfmt=".2f"))


def _passes_s(setup: Setup) -> tuple[float, float]:
    """The quickest of several forward passes, and of backward passes."""
    import torch

    from perfcore.workloads.train_step import build, loss_function

    loss_of, times_s = loss_function(build(dict(TINY), setup), setup), []
    for _ in range(30):
        start_s = time.process_time()
        loss = loss_of(torch.zeros(1, setup.seq, dtype=torch.long))
        turn_s = time.process_time()
        loss.backward()
        times_s.append((turn_s - start_s, time.process_time() - turn_s))
    return min(forward for forward, _ in times_s), min(backward for _, backward in times_s)


def hooks() -> None:
    plain, kept = (Setup(1, 2, "fp32", checkpointing=each) for each in (False, True))
    model = describe(TINY, "tiny").model
    assert model is not None
    saved = sum(segment.hooked for segment in segments(model, Style(), kept))
    (forward_s, backward_s), (hooked_s, again_s) = _passes_s(plain), _passes_s(kept)
    extra_s = hooked_s - forward_s, again_s - backward_s - forward_s  # less the recomputation
    print("µs a saved tensor, forward and backward:", [round(1e6 * s / saved) for s in extra_s])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--hooks", action="store_true")
    arguments = parser.parse_args()
    if arguments.file:
        accuracy(arguments.file)
    (hooks if arguments.hooks else speed)()
