"""What the workloads of a whole model share."""

import gc

import torch

from perfcore import units
from perfcore.experiments.spec import Case, Experiment


def refuse_what_cannot_fit(experiment: Experiment, case: Case) -> None:
    """Before anything is allocated, and against what other processes have left free."""
    if not case.device.is_gpu:
        return
    gc.collect()  # an earlier model's modules may refer to one another
    torch.cuda.empty_cache()
    needed_bytes, free_bytes = experiment.cost(case).footprint_bytes, torch.cuda.mem_get_info()[0]
    if needed_bytes > free_bytes:
        raise torch.OutOfMemoryError(
            f"not tried: it is predicted to need {units.size(needed_bytes)}, and the card has "
            f"{units.size(free_bytes)} free"
        )
