"""A server with a fixed number of slots, first come first served.

A prompt is prefilled alone, stalls the others and yields a token. Each decode step then gives
every running request one more. Static batching admits requests only into an empty batch; in-flight
batching admits one whenever a slot is free. Nothing else differs.
"""

from bisect import bisect_left
from dataclasses import dataclass
from heapq import heappop, heappush
from math import ceil

import numpy as np

from perfcore.llm.serving.step_times import StepTimes
from perfcore.llm.serving.traffic import Floats, Ints, Requests

POLICIES = ("static", "in-flight")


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
        return float((self.first_token_s - self.start_s).sum()) / self.duration_s

    @property
    def ttft_s(self) -> Floats:
        return self.first_token_s - self.requests.arrival_s

    @property
    def end_to_end_s(self) -> Floats:
        return self.finish_s - self.requests.arrival_s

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
    return steps * times.decode_s(batch, context + (steps - 1) / 2)


def _steps_until(times: StepTimes, batch: int, context: float, gap_s: float, most: int) -> int:
    """The fewest steps that last `gap_s`, or `most`."""
    steps = min(most, max(1, ceil(gap_s / times.decode_s(batch, context))))
    if steps == 1 or _stretch_s(times, batch, context, steps - 1) < gap_s:
        return steps
    # Later steps are slower than the first, so fewer are enough.
    return bisect_left(range(steps), gap_s, 1, key=lambda n: _stretch_s(times, batch, context, n))


def simulate(requests: Requests, times: StepTimes, slots: int, policy: str) -> Run:
    """Jumps from one arrival or finish to the next, so long outputs cost no more to simulate."""
    in_flight = bool(POLICIES.index(policy))
    arrival_s = requests.arrival_s.tolist()
    prompts, outputs = requests.prompt_tokens.tolist(), requests.output_tokens.tolist()
    count = len(arrival_s)
    admitted: list[tuple[int, float, float, int]] = []  # slot, start, first token, step
    finish_s, clock = [0.0] * count, [(0.0, 0)]
    free = list(range(slots))
    running: list[tuple[int, int]] = []  # the step that ends it, and the request
    now_s, step, tokens, contexts, head = 0.0, 0, 0, 0, 0

    while head < count or running:
        if not running:
            now_s = max(now_s, arrival_s[head])
        if in_flight or not running:
            closed_s = now_s  # a static batch takes only those that were waiting when it formed
            while free and head < count and arrival_s[head] <= (now_s if in_flight else closed_s):
                start_s, now_s = now_s, now_s + times.prefill_s(prompts[head])
                admitted.append((heappop(free), start_s, now_s, step))
                tokens += 1
                if outputs[head] == 1:
                    finish_s[head] = now_s
                    heappush(free, admitted[head][0])
                else:
                    heappush(running, (step + outputs[head] - 1, head))
                    contexts += prompts[head] + 1
                head += 1
        if not running:
            continue
        batch, steps = len(running), running[0][0] - step
        if in_flight and free and head < count:
            steps = _steps_until(times, batch, contexts / batch, arrival_s[head] - now_s, steps)
        clock.append((now_s, step))
        now_s += _stretch_s(times, batch, contexts / batch, steps)
        step, tokens, contexts = step + steps, tokens + steps * batch, contexts + steps * batch
        clock.append((now_s, step))
        while running and running[0][0] == step:
            done = heappop(running)[1]
            finish_s[done] = now_s
            contexts -= prompts[done] + outputs[done]
            heappush(free, admitted[done][0])

    slot, starts_s, firsts_s, joined = map(np.array, zip(*admitted, strict=True))
    clock_s, clock_steps = np.array(clock).T
    ends_s = np.array(finish_s)
    return Run(
        requests, slots, slot, starts_s, firsts_s, ends_s, joined, clock_s, clock_steps, tokens
    )
