"""The program that Nsight Compute runs: `python -m perfcore.runner.counted FOLDER`."""

import pickle
import sys
from pathlib import Path

from perfcore.runner.counting import FAILURE, REQUEST
from perfcore.runner.worker import run_for_counters

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    failure = run_for_counters(*pickle.loads((folder / REQUEST).read_bytes()))
    (folder / FAILURE).write_text(failure, "utf-8", errors="replace")
