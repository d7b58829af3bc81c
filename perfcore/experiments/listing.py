"""The topics, as the pages group them."""

from perfcore.experiments.accumulation import ACCUMULATION
from perfcore.experiments.coalescing import COALESCING
from perfcore.experiments.collectives import RING
from perfcore.experiments.columnar import COLUMNAR
from perfcore.experiments.copies import COPIES
from perfcore.experiments.divergence import DIVERGENCE
from perfcore.experiments.elementwise import ELEMENTWISE
from perfcore.experiments.latency import LATENCY
from perfcore.experiments.overhead import OVERHEAD
from perfcore.experiments.power import POWER
from perfcore.experiments.precision import PRECISION
from perfcore.experiments.recomputation import CHECKPOINTING, SIGMOIDS
from perfcore.experiments.tiling import TILING
from perfcore.experiments.working_set import WORKING_SET

BY_PAGE = {
    "precision": (PRECISION, ACCUMULATION, POWER),
    "memory": (WORKING_SET, LATENCY, COALESCING, TILING, ELEMENTWISE),
    "execution": (OVERHEAD, DIVERGENCE),
    "fusion": (SIGMOIDS, CHECKPOINTING),
    "transfers": (COPIES, COLUMNAR),
    "collectives": (RING,),
}
TOPICS = {topic.experiment.name: topic for topics in BY_PAGE.values() for topic in topics}
