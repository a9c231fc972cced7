"""One world at one moment: all that the rules may look at. Times are the server's."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from rankpulse.diagnosis.curves.findings import Findings
from rankpulse.diagnosis.settings import Settings
from rankpulse.diagnosis.verdict import Verdict
from rankpulse.report.limits import STILL_AFTER
from rankpulse.report.schema import (
    Frame,
    Group,
    GroupState,
    Identity,
    Raised,
    State,
    Thread,
    WaitsFor,
)

# Agents back off for up to 8 s, so after any outage they return at different times.
RETURN_SECONDS = 15.0
_ENDING_SECONDS = 60.0  # Within this, the ranks of a job that finishes have all ended.
_LARGE_WORLD = 256
_LONGEST_SILENCE = 120.0
# Python calls that suggest a wait, for a rank whose native stack is not known.
_BLOCKING_CALL = re.compile(r"wait|synchronize|run_backward|\.(item|cpu|tolist)\(")


@dataclass(slots=True)
class Rank:
    """One rank's latest report."""

    identity: Identity
    state: State
    seen_at: float  # The time of that report.
    threads: list[Thread] = field(default_factory=list)
    stacks_at: float = 0  # When `threads` was last reported.

    @property
    def number(self) -> int:
        return self.identity.rank

    @property
    def container(self) -> tuple[str, str]:
        """Its host and pod. Pods of one node have their own witnesses, and are killed apart."""
        return self.identity.host, self.identity.pod

    @property
    def groups(self) -> dict[str, GroupState]:
        """Its state in each of its process groups, by the group's key."""
        return {group.key: group for group in self.state.groups}

    def state_in(self, key: str) -> GroupState | None:
        """Return its state in the process group with this key, if it reports one."""
        for group in self.state.groups:
            if group.key == key:
                return group
        return None

    @property
    def stack(self) -> list[Frame]:
        """The frames of its first reported thread, outermost first."""
        return self.threads[0].frames if self.threads else []

    @property
    def stack_is_current(self) -> bool:
        """Whether `stack` shows where it is now, or where it froze or ended."""
        absent = self.state.exit or self.state.frozen
        return bool(absent and absent.stack_taken) or self.state.still >= STILL_AFTER

    @property
    def still(self) -> float:
        """Seconds since a counter or its step last changed, including any time spent frozen."""
        return self.state.still + (self.state.frozen.seconds if self.state.frozen else 0)

    @property
    def motionless(self) -> float:
        """Seconds since it last worked, including any time for which it has been frozen."""
        if (frozen := self.state.frozen) is None:
            return self.state.motionless
        if frozen.worked_ago is not None and not self.seems_blocked_by_peers:
            return frozen.worked_ago
        return self.state.motionless + frozen.seconds

    @property
    def is_stopped(self) -> bool:
        """Whether a signal or a debugger has stopped its process."""
        return self.state.frozen is not None and self.state.frozen.why == "stopped"

    @property
    def expected_for(self) -> float | None:
        """Seconds that its declared phase has left. Negative once that has overrun or ended."""
        if (seconds := self.state.expected_for) is None or self.is_stopped or self.state.exit:
            return None
        return seconds - (self.state.frozen.seconds if self.state.frozen else 0)

    @property
    def outside_wait(self) -> WaitsFor | None:
        """Its wait for a lock, a store key or a file, which another rank may have to end."""
        state = self.state
        if state.waits_for is None or state.exit or state.creating or state.stage == "joining":
            return None
        return state.waits_for if state.waits_for.kind in ("lock", "store", "file") else None

    @property
    def awaited_stack(self) -> list[Frame]:
        """The stack of the thread or child process that it waits for, if that is known."""
        index = self.state.waits_for.stack if self.state.waits_for else None
        return self.threads[index].frames if index and index < len(self.threads) else []

    @property
    def last_call_error(self) -> Raised | None:
        """The exception of a Ray actor's last call, if the actor has done nothing since."""
        ago = self.state.raised_ago
        return self.identity.raised if ago is not None and ago <= self.state.still + 1 else None

    def moved_at(self, seconds_still: float) -> float:
        """Return the server's time for something that it reports as `seconds_still` ago.

        Reported durations stop growing once a rank freezes or leaves its world, so the time since
        then is subtracted too.
        """
        state = self.state
        frozen_for = state.frozen.seconds if state.frozen else 0
        return self.seen_at - seconds_still - frozen_for - state.left_for

    @property
    def seems_blocked_by_peers(self) -> bool:
        """Whether its thread may be waiting for a collective or for the device."""
        spins = self.state.thread_in == "spinning" and self.identity.device != "cpu"
        return spins or self.is_blocked

    @property
    def is_blocked(self) -> bool:
        """Whether its stack shows that its thread waits for a collective or for the device."""
        state = self.state
        if state.thread_in in ("device", "torch"):
            return True
        if not (self.stack and self.stack_is_current):
            return state.in_collective and not state.frozen
        top = self.stack[-1]
        if top.file.endswith(("distributed_c10d.py", "_functional_collectives.py")):
            return True
        if state.thread_in == "other":
            return False
        # A DataLoader or a subprocess is waited for in the standard library.
        in_python = re.search(r"/lib/python3[\d.]*/(?!site-|dist-)", top.file)
        return not in_python and bool(_BLOCKING_CALL.search(top.code or top.function))


class Sighting(msgspec.Struct, omit_defaults=True):
    """One place at which the awaited rank was seen during a wait, and for how long in all."""

    frames: list[Frame]  # Those of the job's own code.
    seconds: float
    phase: str | None = None
    waits_for: WaitsFor | None = None
    awaited_frames: list[Frame] = []  # Of the thread or child that it waited for there.


class Wait(msgspec.Struct):
    """A period in which ranks waited, as `History` remembers it."""

    since: float
    seconds: float
    phase: str = ""  # The phase of the ranks that were waited for.
    group: str = ""  # The key of the group that would have timed out first.
    step: int | None = None  # The latest step of any rank as it began.
    expected_for: float | None = None  # The least `Rank.expected_for` of the ranks that wait.
    rank: int | None = None  # The awaited rank that `sightings` are of.
    seen_at: float = 0  # That rank's latest report among them.
    sightings: list[Sighting] = []


class Drift(msgspec.Struct):
    """The step at which members of a group issued different numbers of collectives."""

    group: str
    step: int
    culprits: list[int]
    counts: list[tuple[int, list[int]]]  # Each number of collectives, and the ranks that issued it.


class Divergence(msgspec.Struct):
    """Replicas of a model whose weights were equal, and no longer are."""

    key: str
    model: str
    size: int
    differs_at: int  # The first step that was seen to begin with different weights.
    equal_at: int  # The last that was seen to begin with equal ones.
    checks: int = 0  # How many have shown the difference.
    steps: int = -1  # `Check.steps` of the latest.
    odd: list[int] = []  # The ranks that differ from a majority, if there is one.
    gap: float = 0  # Between the fingerprints that are furthest apart.


class SameData(msgspec.Struct):
    """Some of `size` replicas that compute equal losses."""

    ranks: list[int]
    size: int
    distinct: int  # How many different losses the replicas have.
    losses: list[tuple[int, float]]  # With their steps.


class KnownLeak(msgspec.Struct):
    """The memory that was last seen to grow, of the leak that would run out first."""

    since: float
    seen_at: float
    of: str  # As in `Growth`.
    ranks: list[int]
    host: str
    whose: str  # As in "the host memory of rank 1".
    rate: str  # As in "1.2 GiB a minute".
    left: int
    limit: int
    room: str  # What those two are of: "host", "cgroup" or "GPU".
    runs_out_in: float
    is_paused: bool = False


class History(msgspec.Struct):
    """What earlier snapshots of this world showed. The `history` module updates it."""

    heard_since: float = 0  # The end of the last silence of the whole world.
    heard_at: float = 0  # `World.heard_at` at the last check.
    checked_at: float = 0
    others_heard_at: float = 0  # The latest `World.others_heard_at`, which leaves out lost jobs.
    wait: Wait | None = None  # The wait in progress.
    lengths: dict[str, list[float]] = {}  # Of recent waits, by the phase that was waited for.
    by_step: list[tuple[int, float]] = []  # The step and length of earlier waits.
    is_starting: bool = False  # Whether the last check saw no step.
    longest: dict[str, Wait] = {}  # The longest wait that has ended, by phase.
    gap: float = 0  # For how long no rank has made progress.
    longest_gap: float = 0  # The longest such gap that has ended.
    rest: float = 0  # For how long no rank has worked either.
    rests: list[float] = []  # The latest such spells to have ended, if they were long.
    drift: Drift | None = None
    uncalled_for: float = 0  # How long all its ranks have waited for a driver to call them.
    compared_at: float = 0  # When the replicas' checks were last compared.
    divergence: Divergence | None = None
    same_data: SameData | None = None
    leak: KnownLeak | None = None  # Of those that have lasted.
    growth: KnownLeak | None = None  # Of any length, for a failure to cite.


@dataclass
class World:
    """A snapshot of one world. `ranks` lacks any rank that has never reported."""

    size: int
    ranks: dict[int, Rank]
    groups: dict[str, Group]
    history: History = field(default_factory=History)
    open_failure: Verdict | None = None  # The failure that is open, if one is.
    listening_since: float = 0  # Silence from before this is the server's own doing.
    settings: Settings = field(default_factory=Settings)
    stacks_asked_at: float = 0  # When fresh stacks were last requested from its ranks.
    others_heard_at: float = 0  # When another job last reported. Given only once this is quiet.
    aborted: bool = False  # `rankpulse run --abort-on` has ended the job for its open failure.
    from_files: bool = False  # Then durations and what ranks were doing are unknown.
    findings: Findings = field(default_factory=Findings)
    refused_at: float = 0  # When the server last answered its reports with 429.

    @cached_property
    def numbers(self) -> list[int]:
        """The ranks that have reported, in order."""
        return sorted(self.ranks)

    @cached_property
    def heard_at(self) -> float:
        """The time of the latest report from any rank."""
        return max([rank.seen_at for rank in self.ranks.values()], default=0)

    @cached_property
    def step(self) -> int | None:
        """The latest step of any rank, or None if none has taken one."""
        steps = [rank.state.step for rank in self.ranks.values() if rank.state.step is not None]
        return max(steps, default=None)

    @cached_property
    def alive(self) -> list[Rank]:
        """The ranks that have not reported an exit, including silent ones."""
        return [rank for rank in self.ranks.values() if rank.state.exit is None]

    @cached_property
    def ended(self) -> list[Rank]:
        is_whole = len(self.alive) == len(self.ranks)
        return [] if is_whole else [rank for rank in self.ranks.values() if rank.state.exit]

    @cached_property
    def silence(self) -> float:
        """How long a rank may go unheard: longer when all reports are slow, as under load."""
        times = sorted([rank.seen_at for rank in self.alive], reverse=True)
        # Over a round of reports ages are spread evenly, so this is two rounds.
        slow = 8 * (self.heard_at - times[len(times) // 4]) if len(times) >= _LARGE_WORLD else 0
        return max(self.settings.silence, min(slow, _LONGEST_SILENCE))

    def is_silent(self, rank: Rank) -> bool:
        """Whether a living rank has gone unheard while others reported.

        Silence is measured against the other ranks, so the server's own trouble never counts. After
        a silence of the whole world, each rank has `RETURN_SECONDS` to come back.
        """
        if rank.state.exit or self.heard_at - rank.seen_at < self.silence:
            return False
        resumed = self.history.heard_since
        return rank.seen_at >= resumed or self.heard_at - resumed >= RETURN_SECONDS

    def quiet_for(self, now: float) -> float:
        """Return for how long no living rank has reported to a server that was listening."""
        return now - max(self.listening_since, self._living_heard_at)

    def may_have_finished(self, rank: Rank) -> bool:
        """Whether a rank was last heard as others began to end, and reports then got 429.

        All ranks of a huge job end together, and their witnesses do not outlive them for long.
        """
        ended_at, failure = self._first_exit_at, self.open_failure
        if rank.state.frozen or (failure and failure.severity == "critical"):
            return False
        is_near = -self.settings.silence < rank.seen_at - ended_at < _ENDING_SECONDS
        return is_near and max(ended_at, rank.seen_at) <= self.refused_at

    @cached_property
    def _first_exit_at(self) -> float:
        return min((rank.seen_at for rank in self.ended), default=-math.inf)

    @cached_property
    def _living_heard_at(self) -> float:
        if len(self.alive) == len(self.ranks):
            return self.heard_at
        return max([rank.seen_at for rank in self.alive], default=0)
