"""Until every experiment's page is on `ExperimentPage`."""

from perfcore.ui.frame.experiment_page import POLL_S as POLL_S
from perfcore.ui.frame.experiment_page import ExperimentPage

Page = ExperimentPage
