"""An engine's scheduler, run request by request: a fixed number of slots, first come first served.

A step gives each decoding request one more token, and fills the rest of its budget with chunks of
the admitted prompts. A prompt's last chunk yields its first token. Static batching admits requests
only into an empty batch, and prefills them all before it decodes. In-flight batching admits one
whenever a slot is free. `steady_state.py` solves the in-flight scheduler for its means.
"""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from heapq import heappop, heappush
from math import ceil

import numpy as np

from perfcore.llm.serving.step_times import StepTimes
from perfcore.llm.serving.traffic import Floats, Ints, Requests

POLICIES = ("static", "in-flight")
MAX_SLOTS = 8192
STEP_TOKENS = 8192  # a step's budget, which vLLM calls max_num_batched_tokens


@dataclass(frozen=True)
class Run:
    requests: Requests
    slots: int
    slot: Ints  # this and the next four are per request
    start_s: Floats
    first_token_s: Floats
    finish_s: Floats
    joined_step: Ints  # decode steps that the server had taken before
    clock_s: Floats  # the moments at which a stretch of decoding began or ended
    clock_steps: Floats  # the decode steps taken by then
    tokens: int  # generated
    prefill_s: float  # in steps that held a chunk of a prompt
    delay_s: float  # that the host adds to each first token

    @property
    def duration_s(self) -> float:
        return float(self.finish_s.max())

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.duration_s

    @property
    def occupancy(self) -> float:
        """The share of slot time that holds an unfinished request."""
        return float((self.finish_s - self.start_s).sum()) / (self.slots * self.duration_s)

    @property
    def prefill_share(self) -> float:
        return self.prefill_s / self.duration_s

    @property
    def ttft_s(self) -> Floats:
        return self.first_token_s + self.delay_s - self.requests.arrival_s

    @property
    def end_to_end_s(self) -> Floats:
        return self.finish_s + self.delay_s - self.requests.arrival_s

    @property
    def tpot_s(self) -> Floats:
        """Each request's mean, stalls included. Requests of one token have none."""
        gaps = self.requests.output_tokens - 1
        return (self.finish_s - self.first_token_s)[gaps > 0] / gaps[gaps > 0]

    def waiting(self, at_s: Floats) -> Ints:
        """Requests that have arrived and have no slot yet."""
        arrived = np.searchsorted(self.requests.arrival_s, at_s, "right")
        return arrived - np.searchsorted(self.start_s, at_s, "right")


def _stretch_s(times: StepTimes, batch: int, context: float, steps: int) -> float:
    """Contexts grow by one a step, so the middle step stands for all."""
    return steps * times.step_s(batch, context + (steps - 1) / 2)


def _steps_until(times: StepTimes, batch: int, context: float, gap_s: float, most: int) -> int:
    """The fewest steps that last `gap_s`, or `most`."""
    if most == 1:
        return 1
    steps = min(most, max(1, ceil(gap_s / times.step_s(batch, context))))
    if steps == 1 or _stretch_s(times, batch, context, steps - 1) < gap_s:
        return steps
    # Later steps are slower than the first, so fewer are enough.
    return bisect_left(range(steps), gap_s, 1, key=lambda n: _stretch_s(times, batch, context, n))


def _chunk(prefilling: deque[list[int]], prompts: list[int], room: int) -> tuple[int, float]:
    """Take up to `room` tokens off the first prompts. Gives how many, and their prompts' length."""
    taken = lengths = 0
    for entry in prefilling:
        part = min(entry[1], room - taken)
        entry[1] -= part
        taken, lengths = taken + part, lengths + part * prompts[entry[0]]
        if taken == room:
            break
    return taken, lengths / taken


def simulate(requests: Requests, times: StepTimes, slots: int, policy: str) -> Run:
    """Jumps from one arrival or finish to the next, so long outputs cost no more to simulate."""
    in_flight = bool(POLICIES.index(policy))
    arrival_s = requests.arrival_s.tolist()
    prompts, outputs = requests.prompt_tokens.tolist(), requests.output_tokens.tolist()
    count = len(arrival_s)
    slot: list[int] = []
    start_s: list[float] = []
    firsts: list[tuple[float, int]] = []  # each first token's time and step
    finish_s, clock = [0.0] * count, [0.0, 0]  # a time and a step, by turns
    free = list(range(slots))
    prefilling: deque[list[int]] = deque()  # a request, and the tokens left of its prompt
    running: list[tuple[int, int]] = []  # the step that ends it, and the request
    now_s, prefill_s, step, contexts, head = 0.0, 0.0, 0, 0, 0

    while head < count or running or prefilling:
        if idle := not (running or prefilling):
            now_s = max(now_s, arrival_s[head])
        while (in_flight or idle) and free and head < count and arrival_s[head] <= now_s:
            slot.append(heappop(free))
            start_s.append(now_s)
            prefilling.append([head, prompts[head]])
            head += 1
        batch = len(running) if not prefilling or (in_flight and times.mixes) else 0
        context = contexts / batch if batch else 0
        if prefilling:
            chunk = _chunk(prefilling, prompts, max(1, STEP_TOKENS - batch))
            steps, time_s = int(batch > 0), times.step_s(batch, context, *chunk)
            prefill_s += time_s
        else:
            steps = running[0][0] - step
            if in_flight and free and head < count:
                steps = _steps_until(times, batch, context, arrival_s[head] - now_s, steps)
            time_s = _stretch_s(times, batch, context, steps)
        clock += now_s, step, now_s + time_s, step + steps
        now_s, step, contexts = now_s + time_s, step + steps, contexts + steps * batch
        while prefilling and not prefilling[0][1]:
            ready = prefilling.popleft()[0]
            firsts.append((now_s, step))
            heappush(running, (step + outputs[ready] - 1, ready))
            contexts += prompts[ready] + 1
        while running and running[0][0] == step:
            done = heappop(running)[1]
            finish_s[done] = now_s
            contexts -= prompts[done] + outputs[done]
            heappush(free, slot[done])

    first_s, joined = map(np.array, zip(*firsts, strict=True))
    clock_s, clock_steps = np.array(clock).reshape(-1, 2).T
    tokens = sum(outputs)
    mean_context = float(requests.prompt_tokens.mean()) + tokens / count / 2
    delay_s = times.delay_s((tokens - count) / max(step, 1), mean_context)
    each = np.array(slot), np.array(start_s), first_s, np.array(finish_s), joined
    return Run(requests, slots, *each, clock_s, clock_steps, tokens, prefill_s, delay_s)
