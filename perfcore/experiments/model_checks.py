"""The experiments that run a whole model."""

from perfcore.experiments.generate import GENERATE
from perfcore.experiments.train_step import TRAIN_STEP

CHECKS = (TRAIN_STEP, GENERATE)
