"""From a case to its workload, by the name in its experiment's declaration."""

from perfcore.experiments.registry import EXPERIMENTS, PluginName, find
from perfcore.experiments.spec import Case
from perfcore.modules.setup import SETUP_PARAM
from perfcore.plugins import loading
from perfcore.workloads.base import Workload, maker_of
from perfcore.workloads.module import ModelStep
from perfcore.workloads.plugin import UsersCode

# A worker imports them all as it starts, so that no measurement waits for an import.
for _each in EXPERIMENTS.values():
    if _each.workload:
        maker_of(_each)


def build(name: str, case: Case) -> Workload:
    experiment = find(name)
    if isinstance(experiment.name, PluginName):
        return (ModelStep if SETUP_PARAM in case.params else UsersCode)(experiment.name, case)
    loading.deactivate()
    return maker_of(experiment)(case)
