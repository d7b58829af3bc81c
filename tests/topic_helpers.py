"""An experiment's takeaway, as its page computes it."""

from perfcore.experiments import registry
from perfcore.experiments.results import Results
from perfcore.experiments.sweeps import opening_points


def takeaway(source, name, axis="", /, **given):
    experiment = registry.find(name)
    axis = axis or next(iter(experiment.axes))
    selected, *rest = opening_points(experiment, source.device, axis, **given)
    also = experiment.also(selected)
    swept = [each for each in (selected, *rest) if each not in also]
    rows = (source.rows(points) for points in ([selected], swept, also))
    results = Results(*rows, axis, "recorded" if source.kind == "recorded" else "measured")
    return [each for each in experiment.takeaway(results) if each]


def awaits_recording(gpu, experiment, variant=None):
    """What docs/development.md lists as missing from the H100's recording."""
    variants = {"attention": "cuda", "matmul": "cuda", "linear": "int4", "precision": "int4"}
    is_new = experiment in ("convolution", "normalisation")
    return gpu == "h100-sxm" and (is_new or (variant and variants.get(experiment) == variant))
