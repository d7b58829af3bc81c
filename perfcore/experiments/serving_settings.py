"""The settings of a serving plan, as `perfcore infer` and the Inference page take them."""

from perfcore.experiments.choice import Choice
from perfcore.experiments.fractional import Fractional
from perfcore.experiments.spec import Param
from perfcore.llm.inference.precision import CACHE_DTYPES, WEIGHT_FORMATS
from perfcore.llm.inference.sharding import MAX_RANKS
from perfcore.llm.serving.engine import MAX_SLOTS
from perfcore.llm.serving.overheads import SCHEDULERS
from perfcore.llm.serving.plan import USUAL_CLIENTS, Settings

MAX_TOKENS = 2**24
_USUAL = Settings()

ENGINE = Choice(
    "engine",
    "Engine",
    _USUAL.engine,
    "Whose scheduler and overheads apply",
    choices=(*SCHEDULERS,),
    choice_labels={name: each.label for name, each in SCHEDULERS.items()},
)
WEIGHTS = Choice(
    "weights",
    "Weights",
    "bf16",
    "\n".join(f"- **{name}**: {form.description}" for name, form in WEIGHT_FORMATS.items())
    + "\n\nA quantized checkpoint starts at its own format, with its own scales and exceptions.",
    choices=(*WEIGHT_FORMATS,),
)
CACHE = Param("cache", "KV cache", "bf16", "How keys and values are stored", choices=CACHE_DTYPES)
TP = Param("tp", "Cards", 1, "Cards that split each layer: tensor parallelism", MAX_RANKS)
EP = Param(
    "ep",
    "Expert groups",
    1,
    "Expert parallelism: the experts are dealt out to so many groups of the cards",
    MAX_RANKS,
)
CONCURRENCY = Param(
    "concurrency",
    "Clients",
    USUAL_CLIENTS,
    "Concurrency: each client sends a new request when its last one ends",
    2**20,
)
RATE = Fractional(
    "request_rate",
    "Requests/s",
    0.0,
    "Requests that arrive at random, whatever is running. 0 is no rate",
    10**6,
    low=0,
)
INPUT = Param("input_tokens", "Prompt", _USUAL.input_tokens, "Mean tokens in", MAX_TOKENS)
OUTPUT = Param("output_tokens", "Answer", _USUAL.output_tokens, "Mean tokens out", MAX_TOKENS)
REQUESTS = Fractional(
    "requests_per_client",
    "Requests each",
    _USUAL.requests_per_client,
    "The length of the run. The clients start at once, which weighs on a short run's mean TTFT",
    10**9,
)
SLOTS = Param("slots", "Slots", _USUAL.slots, "The most requests served at once", MAX_SLOTS)
STEP = Param(
    "step_tokens",
    "Step tokens",
    _USUAL.step_tokens,
    "The most tokens in one step. Longer prompts are prefilled in chunks",
    2**20,
    low=16,
)
PARAMS = (ENGINE, WEIGHTS, CACHE, TP, EP, CONCURRENCY, RATE, INPUT, OUTPUT, REQUESTS, SLOTS, STEP)
