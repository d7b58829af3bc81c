"""The topics, as the pages group them."""

from perfcore.experiments.topics.accumulation import ACCUMULATION
from perfcore.experiments.topics.coalescing import COALESCING
from perfcore.experiments.topics.collectives import RING
from perfcore.experiments.topics.columnar import COLUMNAR
from perfcore.experiments.topics.copies import COPIES
from perfcore.experiments.topics.divergence import DIVERGENCE
from perfcore.experiments.topics.elementwise import ELEMENTWISE
from perfcore.experiments.topics.latency import LATENCY
from perfcore.experiments.topics.overhead import OVERHEAD
from perfcore.experiments.topics.power import POWER
from perfcore.experiments.topics.precision import PRECISION
from perfcore.experiments.topics.recomputation import CHECKPOINTING, SIGMOIDS
from perfcore.experiments.topics.tiling import TILING
from perfcore.experiments.topics.working_set import WORKING_SET

BY_PAGE = {
    "precision": (PRECISION, ACCUMULATION, POWER),
    "memory": (WORKING_SET, LATENCY, COALESCING, TILING, ELEMENTWISE),
    "execution": (OVERHEAD, DIVERGENCE),
    "fusion": (SIGMOIDS, CHECKPOINTING),
    "transfers": (COPIES, COLUMNAR),
    "collectives": (RING,),
}
TOPICS = {topic.experiment.name: topic for topics in BY_PAGE.values() for topic in topics}
