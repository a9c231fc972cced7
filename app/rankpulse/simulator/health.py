"""What a simulated rank reports of its training: its curves, profiles, memory and checks."""

from __future__ import annotations

import math
from statistics import NormalDist

from rankpulse.report.payload import Frame, Gpu, HostUsage, Profile, Replica, State, Step
from rankpulse.simulator import stacks
from rankpulse.simulator.layout import GPUS_PER_HOST
from rankpulse.simulator.scenario import Scenario

_SLOWER_BY = {"slowdown": 0.8, "straggler": 0.3}  # As a share of a healthy step.
_PROFILE_SECONDS, _CHECK_STEPS = 15, 16
_GIB = 1 << 30
_LEAK = 300 << 20  # Bytes a second.
# Fixed samples of a standard normal distribution, so that metrics repeat from run to run.
_NOISE = NormalDist().samples(4099, seed=0)
# The shares that a rank waits in a healthy job. They are of its last four windows of 10 s.
_WAITING = [[round(0.43 + 0.01 * each, 3) for each in _NOISE[n : n + 4]] for n in range(64)]


class Health:
    """Everything here depends only on the scenario, the rank and the step or time."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._fault, self._seconds = scenario, scenario.fault, scenario.step_seconds
        self._last_good = int(scenario.after / self._seconds)
        self._extra = _SLOWER_BY.get(scenario.fault or "", 0) * self._seconds
        self.profile_steps = math.ceil(_PROFILE_SECONDS / self._seconds)
        self._checks: dict[int, tuple[int, list[Replica]]] = {}  # By rank, with the latest's step.

    def step_at(self, elapsed: float) -> int:
        """Return the step after `elapsed` seconds of training."""
        good = min(elapsed, self._last_good * self._seconds)
        return int(good / self._seconds + (elapsed - good) / (self._seconds + self._extra))

    def end_of(self, step: int) -> float:
        """Return after how many seconds of training a step ends."""
        return step * self._seconds + max(0, step - self._last_good) * self._extra

    def step_record(self, rank: int, step: int) -> Step:
        """Return a rank's metrics for one step: a falling loss and gradient norm, with noise."""
        broken = self._first_nan(rank)
        metrics: dict[str, float | str] = {
            "loss": "NaN" if broken is not None and step >= broken else self._loss(rank, step),
            "grad_norm": 0.6 + 3 / (step + 1) + 0.08 * abs(_noise(step)),
            "lr": 3e-4 * min(1, step / 50),
            "step_time": self._step_time(rank, step),
        }
        return {"index": step, "step": step, "metrics": metrics}

    def readings(self, rank: int, step: int, elapsed: float) -> State:
        """Return a rank's step and readings, with those that its witness adds."""
        since_fault, shares = elapsed - self._scenario.after, _WAITING[(rank + step // 10) % 64]
        if is_slow := self._fault == "straggler" and since_fault >= 0:
            is_slow = rank == self._scenario.culprit
            shares = [0.08 if is_slow else 0.31] * 4
        moment = rank + int(elapsed / 2)  # The witness reads the GPU and the memory every 2 s.
        usage = self._host_usage(rank, since_fault, moment)
        state: State = {
            "step": step,
            "step_time": self._step_time(rank, step),
            "waiting": {"shares": shares, "timed": False, "overlaps": [0.0, 0.0, 0.0, 0.0]},
            "finite": {"loss": {"through": step}, "grad_norm": {"through": step}},
            "device_usage": {"allocated": 31 * _GIB, "total": 80 * _GIB},
            "host_usage": usage,
            "memory": usage["room"],
            "gpu": _gpu(rank, moment, 0.75 if is_slow else 0.985),
        }
        if (broken := self._first_nan(rank)) is not None and step >= broken:
            bad = state["finite"]["loss"]
            bad |= {"first_bad": broken, "value": "NaN", "in_a_row": step + 1 - broken}
        if self._scenario.layout.data > 1:
            state["replicas"] = self._replicas(rank, step)
        return state

    def profile(self, rank: int, number: int, step: int) -> Profile | None:
        """Return a rank's profile with this number, if it is complete by `step`."""
        steps = self.profile_steps
        if (first := number * steps) + steps > step:
            return None
        slow = min(steps, max(0, first + steps - self._last_good)) * self._extra
        seconds = steps * self._seconds
        spent = [(part, share * seconds, stack) for part, share, stack in stacks.HEALTHY_STEP]
        is_late = self._fault == "slowdown" or rank == self._scenario.culprit
        spent.append(
            ("data_loading", slow, stacks.DECODING) if is_late else ("waiting_for_device", slow, [])
        )
        frames: dict[tuple[str, int], tuple[int, Frame]] = {}
        sampled = []
        for part, seconds, stack in spent:
            known = [frames.setdefault((f["file"], f["line"]), (len(frames), f)) for f in stack]
            sampled.append((part, seconds, [index for index, _ in known]))
        return {
            "number": number,
            "after_step": first,
            "steps": steps,
            "frames": [frame for _, frame in frames.values()],
            "stacks": sampled,
        }

    def _step_time(self, rank: int, step: int) -> float:
        return self._seconds + self._extra * (step > self._last_good) + 0.01 * _noise(rank, step)

    def _loss(self, rank: int, step: int) -> float:
        noise = _noise(step, 0 if self._fault == "same_data" else rank)
        loss = 2 + 9 / math.sqrt(step + 1) + 0.04 * noise
        # The culprit's spike begins a step early.
        since = step - self._last_good - 1 - (rank != self._scenario.culprit)
        return loss + (9 * 0.995**since if self._fault == "loss_spike" and since >= 0 else 0)

    def _first_nan(self, rank: int) -> int | None:
        """Return the first step at which a rank's loss is NaN. The culprit's is one step early."""
        if self._fault != "nonfinite":
            return None
        return self._last_good + 1 + (rank != self._scenario.culprit)

    def _host_usage(self, rank: int, since_fault: float, moment: int) -> HostUsage:
        leaked, culprit = 0, self._scenario.culprit
        if self._fault == "memory_growth" and rank // GPUS_PER_HOST == culprit // GPUS_PER_HOST:
            leaked = min(int(max(0, since_fault) * _LEAK), 900 * _GIB)
        usage: HostUsage = {
            "rank": 7 * _GIB + (moment % 7 << 20),
            "workers": 4 * _GIB,
            "room": {"used": 96 * _GIB + leaked, "limit": 1024 * _GIB},
        }
        if leaked and rank == culprit:
            usage["workers"] += leaked
            if since_fault > 90:  # An agent needs this long to be sure.
                usage["growth"] = [{"of": "workers", "grown": 80 * _LEAK, "seconds": 80}]
        return usage

    def _replicas(self, rank: int, step: int) -> list[Replica]:
        layout, latest = self._scenario.layout, step - step % _CHECK_STEPS
        if (known := self._checks.get(rank)) and known[0] == latest:
            return known[1]
        is_odd = self._fault == "divergence" and rank == self._scenario.culprit
        replica: Replica = {
            "key": f"{rank // (layout.tensor * layout.data):06x}{rank % layout.tensor:06x}",
            "name": "GPTModel",
            "size": layout.data,
            "checks": [
                (
                    steps,
                    2 * steps,
                    steps + 1,
                    round(_noise(steps) + 0.01 * (is_odd and steps > self._last_good), 7),
                    self._loss(rank, steps + 1),
                )
                for steps in (0, *reversed(range(latest, 0, -_CHECK_STEPS)[:5]))
            ],
        }
        self._checks[rank] = latest, [replica]
        return self._checks[rank][1]


def _gpu(rank: int, moment: int, busy_share: float) -> Gpu:
    return {
        "utilisation": 97 + moment % 4,
        "memory_used": 62 * _GIB,
        "memory_total": 80 * _GIB,
        "temperature": 58 + moment % 5,
        "clock": 1980,
        "throttled": [],
        "busy_share": busy_share,
        "index": rank % GPUS_PER_HOST,
        "ecc_errors": 0,
        "xids": (),
        "lost": False,
    }


def _noise(*key: int) -> float:
    return _NOISE[hash(key) % len(_NOISE)]
