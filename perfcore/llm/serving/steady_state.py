"""A server's mean TTFT, TPOT and throughput: the scheduler of `engine.py`, solved instead of run.

A request ends after `output` steps, so of the other running requests, 1 in `output` is replaced in
each step. The new prompts' chunks lengthen the steps that they join, and that is what TPOT grows
by under load.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from perfcore.llm.serving.engine import STEP_TOKENS
from perfcore.llm.serving.step_times import StepTimes

_HALVINGS = 40
_RAGGED_SHARE = 0.25  # of a step: lengths vary, so a smaller remainder is not always a step more


@dataclass(frozen=True)
class Outcome:
    ttft_s: float | None  # None where the queue only grows
    steady_ttft_s: float | None  # without the wait of the clients' first, simultaneous requests
    tpot_s: float
    requests_per_s: float
    running: float  # requests that hold a slot
    waiting: float | None
    batch: float  # of a decode step
    decode_s: float  # such a step, without a prompt
    queue_s: float  # the part of TTFT that is spent waiting for a slot


@dataclass(frozen=True)
class SteadyState:
    times: StepTimes
    prompt: int
    output: int
    slots: int  # that the engine allows and the cache can hold
    step_tokens: int = STEP_TOKENS

    @property
    def context(self) -> float:
        return self.prompt + self.output / 2

    @cached_property
    def most_running(self) -> float:
        """With more, the prompts that replace those which end would not fit into the steps."""
        if not self.times.mixes and self.output > 1:
            return self.slots
        each_step = (self.prompt + self.output - 1) / self.output
        return min(self.slots, max(1, self.step_tokens / each_step))

    def _room(self, batch: float) -> float:
        return max(1, self.step_tokens - batch * self.times.mixes)

    def _prefill_s(self, batch: float, prompts: float) -> tuple[float, float]:
        """The steps that prefill so many prompts beside `batch` sequences, and their time."""
        room, beside = self._room(batch), (batch * self.times.mixes, self.context)
        steps, rest = divmod(prompts * self.prompt, room)
        time_s = steps * self.times.step_s(*beside, room, self.prompt) if steps else 0
        if rest:
            last = min(1, rest / (_RAGGED_SHARE * room)) if steps else 1
            steps += last
            time_s += last * self.times.step_s(*beside, rest / last, self.prompt)
        return steps, time_s

    def _stall_s(self, batch: float, others: float) -> float:
        """What one prompt adds to the time of the sequences that decode meanwhile."""
        arrivals = others / self.output
        prompts = arrivals / -math.expm1(-arrivals) if arrivals else 1  # in a step that has any
        steps, time_s = self._prefill_s(batch, prompts)
        shared_s = steps * self.times.mixes * self.times.step_s(batch, self.context)
        return max(0, time_s - shared_s) / prompts

    def _service(self, others: float) -> tuple[float, float, float, float]:
        """Among so many others: a request's prefill, its decode batch, that batch's step, and the
        stalls that other prompts add to its decoding."""
        decoding = others * (self.output - 1) / self.output
        company = min(others / self.output, max(0, self._room(decoding) / self.prompt - 1))
        own_s, batch = self._prefill_s(decoding, 1 + company)[1], 1 + decoding
        stalls_s = decoding * self._stall_s(batch, others) if decoding else 0
        return own_s, batch, self.times.step_s(batch, self.context), stalls_s

    def with_clients(self, clients: int, requests_each: float) -> Outcome:
        """They all start at once, and each sends its next request when its last one ends."""
        running, gaps = min(clients, self.most_running), self.output - 1
        own_s, batch, decode_s, stalls_s = self._service(running - 1)
        slot_s, delay_s = (
            own_s + gaps * decode_s + stalls_s,
            self.times.delay_s(batch, self.context),
        )
        cycle_s = max(clients / running * slot_s, slot_s + delay_s)
        queue_s = cycle_s - slot_s - delay_s
        # A first request waits for half of the others' prompts, and a last one meets only half.
        late_share = 1 - 0.5 / requests_each
        (steps, all_s), one_s = self._prefill_s(0, running), self._prefill_s(0, 1)[1]
        last_s = max(all_s, one_s + (running - 1) * self.times.intake_s)
        burst_s = (last_s + max(all_s / steps, one_s)) / 2 - one_s
        return Outcome(
            ttft_s=own_s + delay_s + queue_s * late_share + burst_s / requests_each,
            steady_ttft_s=own_s + delay_s + queue_s,
            tpot_s=decode_s + stalls_s * late_share / max(gaps, 1),
            requests_per_s=clients / cycle_s,
            running=running,
            waiting=clients - running,
            batch=batch,
            decode_s=decode_s,
            queue_s=queue_s * late_share,
        )

    @cached_property
    def _full_slot_s(self) -> float:
        """How long a request holds its slot while every slot is taken."""
        own_s, _, decode_s, stalls_s = self._service(self.most_running - 1)
        return own_s + (self.output - 1) * decode_s + stalls_s

    def with_running(self, running: float) -> Outcome:
        """Poisson arrivals, at the rate that keeps so many requests running on average."""
        slots, gaps = self.most_running, self.output - 1
        others = running * (slots - 1) / slots  # that a running request has beside it
        own_s, batch, decode_s, stalls_s = self._service(others)
        slot_s = own_s + gaps * decode_s + stalls_s
        rate_per_s, queue_s = running / slot_s, math.inf
        # Behind other prompts the wait is M/D/1's, and for a slot it is Sakasegawa's for M/D/c.
        prompt_s = self._stall_s(batch, others) if stalls_s else 0
        busy_share = stalls_s / slot_s
        behind_s = prompt_s * busy_share / (2 * (1 - busy_share))
        if running < slots:
            load = min(rate_per_s * self._full_slot_s / slots, (1 + running / slots) / 2)
            queue_s = load ** (math.sqrt(2 * slots + 2) - 1) / (2 * slots * (1 - load))
            queue_s *= self._full_slot_s
        ttft_s = own_s + self.times.delay_s(batch, self.context) + behind_s + queue_s
        tpot_s = decode_s + stalls_s / max(gaps, 1)
        waiting = rate_per_s * queue_s
        return Outcome(
            ttft_s, ttft_s, tpot_s, rate_per_s, running, waiting, batch, decode_s, queue_s
        )

    @cached_property
    def saturated(self) -> Outcome:
        """Its rate is the server's capacity."""
        full = self.with_running(self.most_running)
        return replace(full, ttft_s=None, steady_ttft_s=None, waiting=None, queue_s=0)

    def at_rate(self, rate_per_s: float) -> Outcome:
        if rate_per_s >= self.saturated.requests_per_s:
            return self.saturated
        low, high = 0.0, self.most_running
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            slower = self.with_running(middle).requests_per_s < rate_per_s
            low, high = (middle, high) if slower else (low, middle)
        return replace(self.with_running(low), requests_per_s=rate_per_s)
