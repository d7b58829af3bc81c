"""GPU Performance Explorer.

Stable between releases: the command line, its JSON, what it stores, the names in `__all__`, and the
functions `perfcore.kernels.{matmul.matmul, gelu.gelu, sincos.sincos, softmax.softmax,
attention.attention}`. Every other module of this package is private.
"""

from importlib import import_module

from perfcore.errors import InputError, PerfcoreError
from perfcore.plugins.api import experiment, param

__version__ = "0.1.0"

# Imported on first use, so that importing this package loads neither pandas nor torch.
# Type checkers read these names from __init__.pyi.
_HOMES = {
    "analyse": "modules",
    "Analysis": "modules",
    "predict": "experiments",
    "run": "experiments",
    "Rows": "experiments",
    "infer": "serving",
    "ServingPlans": "serving",
    "train": "training",
    "TrainingPlan": "training",
    "read_trace": "traces",
    "Trace": "traces",
    "Figure": "display",
}
__all__ = ["InputError", "PerfcoreError", "__version__", "experiment", "param", *_HOMES]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'perfcore' has no attribute {name!r}")
    return getattr(import_module(f"perfcore.api.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
