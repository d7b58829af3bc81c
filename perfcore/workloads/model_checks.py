"""The workloads that run a whole model."""

from perfcore.workloads.generate import Generate
from perfcore.workloads.train_step import TrainStep

CHECKS = {"train_step": TrainStep, "generate": Generate}
