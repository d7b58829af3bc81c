"""Deployments that the inference and serving tests share."""

from dataclasses import replace

from perfcore import sources
from perfcore.costmodel.counts.collectives import Link
from perfcore.experiments.ceilings import from_datasheet
from perfcore.llm.configs import load
from perfcore.llm.inference.deployment import Deployment, Gpu

LINK = Link(450e9, 1e-6)


def deploy(model, gpu="h100-sxm", calibrated=False, **settings):
    """On the datasheet's rates alone, which tests can work out by hand, unless `calibrated`."""
    source = sources.predicted(gpu)
    stated = from_datasheet(source.sheet)
    card = Gpu(gpu, source.device.memory_bytes, stated, stated)
    if calibrated:
        card = replace(card, ceilings=source.ceilings(), card=source.basis().card)
    layers = load.from_preset(model).model if isinstance(model, str) else model
    return Deployment(layers, card, LINK, **settings)


def named_steps(deployment, feed):
    return {step.name: step for step in deployment.kernels.steps(feed)}
