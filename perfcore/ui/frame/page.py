"""Until every experiment's page is on `ExperimentPage`."""

from perfcore.ui import model_picker
from perfcore.ui.frame.controls import OWN_CHOICE
from perfcore.ui.frame.experiment_page import POLL_S as POLL_S
from perfcore.ui.frame.experiment_page import ExperimentPage
from perfcore.ui.frame.planning import Plan


class Page(ExperimentPage):
    def pick_model(self, own_label: str, question: str) -> Plan | None:
        loaded = model_picker.pick_model(self.controls, OWN_CHOICE, own_label)
        if loaded is None:
            return None
        plan = Plan(self.experiment.name, self.source, self.controls)
        plan.loaded = loaded
        self.predict_for_a_gpu(question)
        return plan
