"""A card that is not there. Its worker answers from a model whose constants the test chooses."""

import random
from dataclasses import replace

from perfcore import sources
from perfcore.costmodel.card import Card, Ceilings
from perfcore.costmodel.fits import fit_for
from perfcore.costmodel.predict import predict
from perfcore.experiments import registry
from perfcore.experiments.spec import Case
from perfcore.hardware import local, telemetry
from perfcore.hardware.device import Device
from perfcore.results.types import Measurement, Profile
from perfcore.runner.queue import Queue

KERNEL = "nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_TNT"
FIT = fit_for((9, 0))
CEILINGS = Ceilings(3e12, {}, 1.2e-6, 6e-6)
OFF_BY = 1.5  # what a probed term really costs, over what is assumed


class PretendGpu:
    """`changes` alter every measurement, and `before` is called ahead of each point."""

    def __init__(self, monkeypatch, home, name="NVIDIA H100 80GB HBM3", **constants):
        self.device = Device("cuda", name, 80 * 2**30, 132, (9, 0), 50 * 2**20, "GPU-pretend")
        self.card = Card(
            self.device,
            None,
            CEILINGS,
            self.device.l2_bytes,
            FIT.constants | constants,
            FIT.spreads,
        )
        self.changes, self.before = {}, lambda job: None
        self.failing = ()  # the variants whose results are wrong
        self.versions = {"torch": "2.11.0"}
        self._noise = random.Random(0)
        sources.shut_down()
        monkeypatch.setenv("PERFCORE_HOME", str(home))
        monkeypatch.setattr(local, "gpus", lambda: (self.device,))
        monkeypatch.setattr(local, "versions", lambda device: self.versions)
        monkeypatch.setattr(telemetry, "read", lambda device: None)
        monkeypatch.setattr(Queue, "_run", lambda queue, *turn: self._answer(*turn))

    @property
    def source(self):
        return sources.live(self.device)

    def _answer(self, lane, job, point):
        self.before(job)
        cases = [(point.experiment, variant, point.params) for variant in point.variants]
        if lane == "profile_point":
            return [Profile(*case, [KERNEL], grids=[[2, 66, 1]]) for case in cases]
        return [replace(self._measure(*case, point.load), **self.changes) for case in cases]

    def _measure(self, name, variant, params, load):
        if variant in self.failing:
            return Measurement(name, variant, params, load, "wrong_result", "it differs from fp32")
        experiment = registry.find(name)
        cost = experiment.cost(Case(params, variant, self.device))
        eager = experiment.variant(variant).timing != "graph"
        capped = load == "sustained" and experiment.variant(variant).reaches_cap
        python_s = self.card.constants["eager_launch_s"] * eager
        time_s = predict(cost.kernels, self.card, python_s=python_s, sustained=capped).time_s
        if terms := experiment.terms(Case(params, variant, self.device), self.card):
            own_s = sum(t.amount * t.assumed_s * (OFF_BY if t.probe else 1) for t in terms)
            time_s = max(time_s, own_s) if experiment.python_terms else own_s
        time_s *= self._noise.lognormvariate(0, 0.01)
        taken = {"time_s": time_s, "contended": False, "throttle": [], "measured_at": "2026-01-01"}
        return Measurement(name, variant, params, load, "ok", **taken)
