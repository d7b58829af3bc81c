from perfcore.api.display import Figure as Figure
from perfcore.api.experiments import Rows as Rows
from perfcore.api.experiments import predict as predict
from perfcore.api.experiments import run as run
from perfcore.api.modules import Analysis as Analysis
from perfcore.api.modules import analyse as analyse
from perfcore.api.serving import ServingPlans as ServingPlans
from perfcore.api.serving import infer as infer
from perfcore.api.traces import Trace as Trace
from perfcore.api.traces import read_trace as read_trace
from perfcore.api.training import TrainingPlan as TrainingPlan
from perfcore.api.training import train as train
from perfcore.errors import InputError as InputError
from perfcore.errors import PerfcoreError as PerfcoreError
from perfcore.plugins.api import experiment as experiment
from perfcore.plugins.api import param as param

__version__: str
