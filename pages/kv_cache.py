"""KV cache: the time per token with and without it, or its size in a chosen model."""

from perfcore.experiments.kv_cache import KV_CACHE
from perfcore.ui import experiment_view
from perfcore.ui.frame.controls import OWN_CHOICE
from perfcore.ui.frame.experiment_page import ExperimentPage
from perfcore.ui.kv_cache import chosen_model, small_decoder
from perfcore.ui.model_picker import pick_model
from perfcore.ui.model_plan import Plan

question = "What does remembering keys and values save, and what does it fill?"
page = ExperimentPage(KV_CACHE, "KV cache", question)
if loaded := pick_model(page.controls, OWN_CHOICE, "Our small decoder, timed"):
    page.predict_for_a_gpu("When does this model's cache fill the card?")
    chosen_model.show(Plan(page, loaded))
else:
    experiment_view.show(page, small_decoder.PICTURES)
