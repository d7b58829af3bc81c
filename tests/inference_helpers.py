"""Deployments that the inference and serving tests share."""

from perfcore import sources
from perfcore.costmodel.card import Card, Ceilings
from perfcore.costmodel.timing.collectives import Link, LinkFit, Protocol
from perfcore.llm.configs import load
from perfcore.llm.inference.deployment import Deployment

_ROUND = {"LL": Protocol(2e-6, 1e-6, 1)}
LINK = Link(LinkFit(_ROUND, _ROUND, {"ring": (1, 1, 1)}, 1.1), 450e9)


def deploy(model, gpu="h100-sxm", calibrated=False, **settings):
    """On the datasheet's rates alone, which tests can work out by hand, unless `calibrated`."""
    card = sources.predicted(gpu).card()
    if not calibrated:
        stated = Ceilings(card.sheet.bandwidth_bytes_per_s, card.sheet.peak_flops_per_s)
        card = Card(card.device, card.sheet, stated)
    layers = load.from_preset(model).model if isinstance(model, str) else model
    return Deployment(layers, card, LINK, **settings)


def named_steps(deployment, feed):
    return {step.name: step for step in deployment.kernels.steps(feed)}
