"""GPU Performance Explorer.

Stable between releases: the command line, its JSON, what it stores, `perfcore.experiment` and
`perfcore.param`, which declare your own experiments, and the functions
`perfcore.kernels.{matmul.matmul, gelu.gelu, sincos.sincos, softmax.softmax, attention.attention}`.
Every other module of this package is private.
"""

from perfcore.plugins.api import experiment, param

__version__ = "0.1.0"
__all__ = ["__version__", "experiment", "param"]
