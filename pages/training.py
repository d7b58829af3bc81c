"""Training: the memory and time of one step, the settings that fit, and the cost of a whole run."""

from perfcore.experiments.spec import Param
from perfcore.llm.configs.stand_in import with_layers
from perfcore.ui.frame.layout import Page
from perfcore.ui.frame.messages import one_line_errors
from perfcore.ui.model_picker import pick_model
from perfcore.ui.model_plan import Plan
from perfcore.ui.training import ranking, run, step

VIEWS = {"step": "One step", "fit": "What fits", "run": "Whole run"}
DEFAULT_MODEL = "llama-3.2-1b"

page = Page("training", "Training", "Does it fit, how long will it take, and at what cost?")
page.predict_for_a_gpu()
page.controls.presets(run.PRESETS)
view = page.controls.choice(Param("view", "Plan", "step", "What to plan", choices=(*VIEWS,)), VIEWS)
# A run's thousand GPUs are not what one step is planned on.
page.controls.keep_apart("gpus", "run" if view == "run" else "step")
with one_line_errors():
    if view != "run":
        show = step.show if view == "step" else ranking.show
        loaded = pick_model(page.controls, DEFAULT_MODEL)
        show(Plan(page, loaded and with_layers(loaded)))
    else:
        run.show(Plan(page, pick_model(page.controls, DEFAULT_MODEL, "Just a parameter count")))
