"""The report format as the server decodes and checks it, with each field's limits.

A `Batch` holds `Report`s. Each has a rank's `State` and, when needed, its `Identity`, stacks and
steps. A `Brief` is a report that leaves out more of what the server has already. The `Reply` holds
a `Receipt` for each. Class names and docstrings here appear in the OpenAPI document.
"""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from rankpulse.report.limits import (
    MAX_ALIASES,
    MAX_AWAITED_PIDS,
    MAX_CHECKS,
    MAX_GAPS,
    MAX_GROUPS,
    MAX_LABELS,
    MAX_LINK_LENGTH,
    MAX_LINKS,
    MAX_LOCKS,
    MAX_METRICS,
    MAX_NEEDED_RANGES,
    MAX_PEERS,
    MAX_PROFILE_DEPTH,
    MAX_PROFILE_FRAMES,
    MAX_PROFILE_STACKS,
    MAX_REPLICAS,
    MAX_REPORTS,
    MAX_SECONDS,
    MAX_SETTINGS,
    MAX_SPANS,
    MAX_STEPS,
    MAX_WORLD_SIZE,
    SLACK_MEMBER,
)

# Postgres cannot store NUL in text.
Name = Annotated[str, Meta(max_length=300, pattern=r"^[^\x00]*$")]
Key = Annotated[str, Meta(min_length=1, max_length=100, pattern=r"^[^\x00]*$")]
# These allow NUL, because patterns are slow to check. Use them only for text that stays inside a
# stored JSON document, where NUL is escaped.
Word = Annotated[str, Meta(min_length=1, max_length=100)]
Line = Annotated[str, Meta(max_length=300)]
Text = Annotated[str, Meta(max_length=8000)]
Link = Annotated[str, Meta(max_length=MAX_LINK_LENGTH, pattern=r"^https?://")]
# The name of some stacks or operations: 24 hex digits of a hash of their JSON.
Hash = Annotated[str, Meta(max_length=24, pattern=r"^[0-9a-f]{24}$")]
Count = Annotated[int, Meta(ge=0, le=2**53)]
RankNumber = Annotated[int, Meta(ge=0, lt=MAX_WORLD_SIZE)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Share = Annotated[float, Meta(ge=0, le=1)]
Peers = Annotated[tuple[RankNumber, ...], Meta(max_length=MAX_PEERS)]
NonFinite = Literal["NaN", "Infinity", "-Infinity"]
Stride = Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)]
Run = tuple[RankNumber, Stride, Stride]  # The start, stop and stride of some global ranks.
Shares = Annotated[list[Share], Meta(min_length=1, max_length=16)]


class Part(msgspec.Struct, omit_defaults=True, gc=False):
    """The base of a report's parts. Fields that hold their default are left out when encoded."""


class Frame(Part):
    """One frame of a Python stack. `code` is the text of its line."""

    file: Line
    line: Count
    function: Line
    code: Line = ""


class Thread(Part):
    """A Python stack, outermost frame first."""

    name: Line
    frames: Annotated[list[Frame], Meta(max_length=128)]


Threads = Annotated[list[Thread], Meta(max_length=32)]


class Operation(Part):
    """A collective, send or receive. With no `op`, all that is known is that it exists."""

    op: Word | None = None
    seq: Count | None = None
    done: bool = False
    issued: Seconds | None = None  # When it was called. Comparable only within one rank.
    started: bool | None = None
    elements: Count | None = None
    dtype: Word | None = None
    p2p: bool = False
    to: Peers = ()  # The global ranks that it sends to.
    source: Peers = ()  # The global ranks that it receives from.
    expected: bool | None = None  # Whether it continues the cycle of earlier steps.
    unconfirmed: bool = False  # The recorder cannot say whether it has finished.
    root: RankNumber | None = None  # The global rank at the root of a broadcast or the like.
    caller: Frame | None = None  # The line that issued it.
    logged_seq: Count | None = None  # What torch's logs call it, if CUDA graphs have shifted that.

    @property
    def shown_seq(self) -> int | None:
        """The SeqNum to show to a user: the one that torch's own logs give."""
        return self.logged_seq or self.seq


Recent = Annotated[tuple[Operation, ...], Meta(max_length=32)]


class Rhythm(Part):
    """How many collectives each recent optimizer step issued in a group.

    `runs` holds pairs of [number of steps, collectives in each], oldest first, ending at `step`.
    """

    step: Count
    runs: Annotated[list[tuple[Count, Count]], Meta(max_length=32)]


class GroupState(Part):
    """A rank's position in one process group. `key` is that of a `Group` in its identity."""

    key: Word
    seq: Count = 0  # The SeqNum: how many collectives it has issued, not counting p2p.
    exact: bool = True  # False if `seq` is an estimate.
    still: Seconds = 0  # Since the group last made progress.
    blind: bool = False  # Unfinished operations cannot be seen.
    pending: Operation | None = None  # The oldest unfinished operation.
    recent: Recent = ()
    rhythm: Rhythm | None = None
    replayed: Count = 0  # How many of `seq` ran in CUDA graphs, which torch does not number.


class Freeze(Part):
    """Why the process cannot report, and for how long, as its witness sees it.

    A thread holds the GIL, the process has been stopped, or it is in an uninterruptible disk wait.
    """

    why: Literal["gil", "stopped", "disk"]
    seconds: Seconds
    stack_taken: bool = False
    worked_ago: Seconds | None = None  # Since it last computed or did I/O, if it has while frozen.


class Exit(Part):
    """How the process ended. With no field set, it was killed by an unknown signal."""

    code: Annotated[int, Meta(ge=0, le=255)] | None = None
    signal: Key | None = None
    error: Text | None = None
    output: Text = ""
    host_oom: bool = False
    stack_taken: bool = False
    from_actor: Key | None = None  # The Ray actor whose failure this error passes on.

    @property
    def clean(self) -> bool:
        """Whether the process exited with code 0 and no error."""
        return self.code == 0 and self.error is None


class Raised(Part):
    """The latest exception to leave one of an actor's methods. The actor lives on."""

    error: Text
    stack: Thread
    phase: Line | None = None


class Finiteness(Part):
    """Whether a metric has stayed finite up to step `through`.

    If not, `first_bad` is the step at which its latest run of NaN or infinite values began, and
    `value` says which. The run is `over` once the metric has been finite again for a while.
    """

    through: Count
    first_bad: Count | None = None
    value: NonFinite | None = None
    over: bool = False
    # Of the loss: how many bad values have come in a row, with no finite gradient norm among them.
    in_a_row: Count | None = None


class Waiting(Part):
    """The share of each recent window of time that the rank spent waiting for others.

    Without `overlaps`, waiting means having an operation unfinished, and with `timed` one that has
    also started on the GPU. With `overlaps`, it means that the training thread waited for the GPU.
    Each overlap is then the further share that the thread worked on the host while the GPU was
    still busy.
    """

    shares: Shares
    timed: bool = False
    overlaps: Shares | None = None

    def __post_init__(self) -> None:
        if self.overlaps and len(self.overlaps) != len(self.shares):
            raise ValueError("`overlaps` and `shares` differ in length")


class Creating(Part):
    """A call that makes a process group, and has not returned."""

    call: Word
    # The ranks that must call it too.
    needs: Annotated[list[Run], Meta(min_length=1, max_length=MAX_NEEDED_RANGES)]
    still: Seconds
    number: Count | None = None  # Its place among the `new_groups`, if it is one of them.

    def __post_init__(self) -> None:
        if not 0 < sum(len(range(*run)) for run in self.needs) <= MAX_WORLD_SIZE:
            raise ValueError("`needs` is empty, or larger than any world")


class WaitsFor(Part):
    """What the training thread is blocked on, other than a collective or its GPU.

    `what` is a thread's name, a process's role or command, a lock's path, or a store's keys. "file"
    is a loop that sleeps until a file appears, "input" is stdin, and "output" is stdout or stderr.
    """

    kind: Literal["thread", "process", "lock", "store", "file", "input", "output"]
    what: Line = ""
    seconds: Seconds = 0  # For how long.
    stack: Count | None = None  # The index in `stacks` of the thread or process that it waits for.
    # The process, or several of which it is one.
    pids: Annotated[tuple[Count, ...], Meta(max_length=MAX_AWAITED_PIDS)] = ()
    timeout: Seconds | None = None


class Gpu(Part):
    """The health and load of the rank's GPU, from NVML."""

    index: Count | None = None
    utilisation: Count | None = None
    memory_used: Count | None = None
    memory_total: Count | None = None
    temperature: Count | None = None
    clock: Count | None = None
    throttled: Annotated[tuple[Key, ...], Meta(max_length=8)] = ()
    ecc_errors: Count = 0
    xids: Annotated[tuple[Count, ...], Meta(max_length=16)] = ()
    lost: bool = False
    unanswered_for: Seconds = 0  # How long NVML has given no answer.
    busy_share: Share | None = None  # Mean utilisation over about the last 40 s.


class Memory(Part):
    """The bytes in use by the rank's cgroup, less the cache that it could drop, and its limit."""

    used: Count
    limit: Count


class Growth(Part):
    """Memory that has grown steadily for the last `seconds`, by `grown` bytes.

    It is that of the rank's own process, of its child processes, of its whole cgroup, or of the
    tensors on its device.
    """

    of: Literal["rank", "workers", "cgroup", "device"]
    grown: Count
    seconds: Annotated[float, Meta(ge=1, le=MAX_SECONDS)]
    pids: Annotated[tuple[Count, ...], Meta(max_length=8)] = ()  # The workers that grow most.

    @property
    def rate(self) -> float:
        """Bytes a second."""
        return self.grown / self.seconds


class HostUsage(Part):
    """The bytes of host memory that a rank uses, and the room that it has.

    `room` is its cgroup's use and limit, or the host's if that has less left. Ranks of one host
    with the same `pool` share it.
    """

    rank: Count
    workers: Count = 0  # Its child processes, at any depth.
    room: Memory | None = None
    pool: Line = ""  # A name for the cgroup, or "" for the host.
    growth: Annotated[tuple[Growth, ...], Meta(max_length=3)] = ()


class DeviceUsage(Part):
    """The bytes in a rank's tensors at the end of a step, and the size of its device."""

    allocated: Count
    total: Count
    peak: Count = 0  # Within a step. Given only while it rises.
    growth: Growth | None = None


class Check(Part, array_like=True):
    """What a replica had in the step that followed `steps` optimizer steps.

    Checks of two ranks compare only if `steps` and `seq`, their group's counter, are both equal.
    """

    steps: Count
    seq: Count
    step: Count  # The number of the step under way, as the job counts.
    # A fingerprint, which moves by about the relative change of any one tensor.
    weights: Annotated[float, Meta(ge=-1e9, le=1e9)] | None = None
    loss: float | None = None  # Only if no other rank had a share in it.


class Replica(Part):
    """A rank's copy of a model. Ranks whose copies have the same `key` are data-parallel peers."""

    key: Word
    name: Line  # The model's class, or "" for a job with no wrapper.
    size: Annotated[int, Meta(ge=2, le=MAX_WORLD_SIZE)]  # How many ranks have a copy.
    checks: Annotated[tuple[Check, ...], Meta(max_length=MAX_CHECKS)] = ()


class Stepping(Part):
    """When the rank took its first step and its latest."""

    first: Count  # The first step's number.
    first_ago: Seconds  # Since that step ended.
    last_ago: Seconds  # Since `State.step` ended.
    # The agent counts the steps, from 1 or from a loaded optimizer's count. It may be too low.
    counted: bool = False
    restored: bool = False  # An optimizer's state was loaded before the first step.


class State(Part):
    """A rank at one moment. Durations come from its own monotonic clock."""

    stage: Literal["starting", "joining", "running", "left"] = "running"
    step: Count | None = None
    step_time: Seconds | None = None
    still: Seconds = 0  # Since a counter or the step last changed.
    motionless: Seconds = 0  # Since any of its threads or child processes last worked, too.
    activity: Literal["busy", "blocked", "disk"] | None = None
    phase: Line | None = None
    phase_for: Seconds = 0
    # For how much longer the job expects its phase to last. Negative: since that ran out or ended.
    expected_for: Annotated[float, Meta(ge=-MAX_SECONDS, le=MAX_SECONDS)] | None = None
    exiting: bool = False  # Its main script has ended, but the process has not.
    waits_for: WaitsFor | None = None
    locks: Annotated[tuple[Line, ...], Meta(max_length=MAX_LOCKS)] = ()  # The paths that it holds.
    caught_oom_in: Count | None = None  # The latest step in which its GPU ran out of memory.
    skipped_step: Count | None = None  # The latest step that it began and gave up.
    left_for: Seconds = 0  # Since it left its world.
    unblocked_for: Seconds | None = None  # Since it last had a wait of its own.
    in_collective: bool = False  # Its innermost Python frame is a `torch.distributed` call.
    # By its native stack: waiting for the GPU, asleep elsewhere in torch, neither, or running in
    # one place that cannot be told.
    thread_in: Literal["device", "torch", "other", "spinning"] | None = None
    # Calls begun that create a group and that every rank must make. While joining: failed ones.
    new_groups: Count = 0
    creating: Creating | None = None
    groups: Annotated[list[GroupState], Meta(max_length=MAX_GROUPS)] = []
    unplaced_work: bool = False  # Something is unfinished, in a group not yet known.
    frozen: Freeze | None = None
    exit: Exit | None = None
    finite: dict[Literal["loss", "grad_norm"], Finiteness] = {}
    waiting: Waiting | None = None
    pipeline_stage: Line = ""  # Equal for ranks that hold the same place in their pipelines.
    gpu: Gpu | None = None
    dropped_steps: Count = 0
    raised_ago: Seconds | None = None  # Since the exception in `Identity.raised`.
    stepping: Stepping | None = None
    memory: Memory | None = None
    host_usage: HostUsage | None = None
    device_usage: DeviceUsage | None = None
    replicas: Annotated[tuple[Replica, ...], Meta(max_length=MAX_REPLICAS)] = ()


class Group(Part):
    """One backend of a process group. `members` holds [start, stop, stride] of global ranks."""

    key: Key
    name: Line
    members: Annotated[list[Run], Meta(min_length=1, max_length=65536)]
    description: Line = ""
    backend: Line = ""
    timeout: Seconds | None = None

    @property
    def on_device(self) -> bool:
        """Whether a call only enqueues its operation, so that the CPU runs ahead of it."""
        return self.backend != "gloo"

    @property
    def ranks(self) -> list[int]:
        """The members' global ranks."""
        return [rank for run in self.members for rank in range(*run)]

    @property
    def size(self) -> int:
        return sum(len(range(*run)) for run in self.members)

    def has(self, rank: int) -> bool:
        """Return whether this global rank is a member."""
        return any(rank in range(*run) for run in self.members)

    @property
    def role(self) -> str:
        """What a framework calls it, such as "tensor model parallel". Sibling groups share it."""
        if self.description in ("default_pg", "undefined"):
            return ""
        return self.description.replace("_GROUP", "").replace("_", " ").lower()

    @property
    def short_label(self) -> str:
        """The group's name for a sentence, such as "the default group" or "group 3"."""
        # Hashed names have 40 characters.
        return (
            "the default group" if self.description == "default_pg" else f"group {self.name[:12]}"
        )

    @property
    def label(self) -> str:
        """The short label, followed by the group's role if it has one."""
        return f"{self.short_label} ({self.role})" if self.role else self.short_label


class RunIdentity(Part):
    """What makes a new launch the next attempt of an earlier job, which has the same `key`.

    With a key that the user `named`, any launch does. Otherwise a scheduler has restarted the job
    only if the `incarnation` differs: Slurm's count of requeues, or a name for a pod's container.
    """

    key: Key
    source: Literal["named", "slurm", "kubernetes"] = "named"
    incarnation: Name = ""
    command: Name = ""  # Tells apart the job steps of one batch script.


class JobIdentity(Part):
    """The job that a process is part of. Worlds with the same `launch` form one job."""

    name: Name
    launch: Key
    owner: Name = ""
    simulated: bool = False
    scheduler_id: Name = ""
    labels: Annotated[dict[Key, Name], Meta(max_length=MAX_LABELS)] = {}
    run: RunIdentity | None = None
    alert_to: Name = ""  # The names of the destinations that it chooses, with commas between.
    slack_member: Annotated[str, Meta(pattern=f"^({SLACK_MEMBER})?$")] = ""  # Whom to mention.


class WorldIdentity(Part):
    """The world that a process is part of. Processes with the same `rendezvous` form one world."""

    rendezvous: Key
    size: Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)]
    restarts_job: bool = False  # If its launch already has a world, this is a new attempt.
    timeout: Seconds | None = None  # As the user gave it.
    role: Name = ""  # Its part in a job of several worlds, such as "actor".
    # The `rendezvous` that other hosts may give for the same world.
    aliases: Annotated[tuple[Key, ...], Meta(max_length=MAX_ALIASES)] = ()
    standby: Literal["command", "helper"] | None = None  # It has no process group, so far.


class Identity(Part):
    """Who a process is and how it is set up: the part of a report that seldom changes."""

    job: JobIdentity
    world: WorldIdentity
    rank: RankNumber
    host: Name  # The scheduler's name for the node, where that is known.
    pid: Count
    # Whose name `host` is: a node's in that scheduler, a machine's own, or only a container's.
    host_kind: Literal["slurm", "kubernetes", "machine", "container"] | None = None
    cluster: Name = ""  # The Slurm cluster that the node is in.
    pod: Name = ""
    wrapper_pid: Count | None = None
    wrapper_script: Key | None = None  # Names a script between it and its launcher.
    actor: Key | None = None
    raised: Raised | None = None
    device: Name = "cpu"
    gpu: Line | None = None
    versions: Annotated[dict[Word, Line], Meta(max_length=32)] = {}
    settings: Annotated[dict[Word, Line], Meta(max_length=MAX_SETTINGS)] = {}
    # In seconds, by the names of the server's flags, such as "wait_warning".
    thresholds: Annotated[dict[Word, Seconds], Meta(max_length=16)] = {}
    witnessed: bool = False
    groups: Annotated[list[Group], Meta(max_length=MAX_GROUPS)] = []
    # What cannot be seen on this rank, as sentences for the job's page.
    gaps: Annotated[tuple[Line, ...], Meta(max_length=MAX_GAPS)] = ()
    # The run's pages in experiment trackers, by the tracker's name.
    links: Annotated[dict[Word, Link], Meta(max_length=MAX_LINKS)] = {}

    def __post_init__(self) -> None:
        size = self.world.size
        if self.rank >= size:
            raise ValueError(f"`rank` {self.rank} is outside a world of {size}")
        for group in self.groups:
            if group.size > size or not all(
                start < stop <= size for start, stop, _ in group.members
            ):
                raise ValueError(
                    f"`members` of group {group.key} are empty or lie outside a world of {size}"
                )


class Step(Part):
    """Some or all of one step's metrics. A step may have several such records."""

    index: Count  # Rises with each record of a process, so that a resent one is stored once.
    step: Count
    metrics: Annotated[dict[Key, float | NonFinite], Meta(max_length=MAX_METRICS)]


class Span(Part):
    """A checkpoint's save or load, or an evaluation, that has ended.

    A job's spans of one kind at one step are merged, so sending one again does no harm.
    """

    kind: Literal["save", "load", "evaluation"]
    began: Seconds  # On the report's `clock`.
    seconds: Seconds
    step: Count | None = None  # The last step before it.
    path: Line = ""
    complete: bool = True  # False if it raised.
    background: bool = False  # Training went on meanwhile, as in an asynchronous save.


class SampledStack(Part, array_like=True):
    """The time spent on one stack. `frames` indexes its profile's, outermost first."""

    part: Word  # Of the step. An unknown one counts as "other".
    seconds: Seconds
    frames: Annotated[tuple[Count, ...], Meta(max_length=MAX_PROFILE_DEPTH)]


class Profile(Part):
    """Where the training thread spent the time from the end of one step to that of a later one."""

    number: Count  # Rises with each of a process, so that a resent one is stored once.
    after_step: Count
    steps: Annotated[int, Meta(ge=1, le=2**53)]
    frames: Annotated[list[Frame], Meta(max_length=MAX_PROFILE_FRAMES)]
    stacks: Annotated[list[SampledStack], Meta(min_length=1, max_length=MAX_PROFILE_STACKS)]

    def __post_init__(self) -> None:
        if any(index >= len(self.frames) for stack in self.stacks for index in stack.frames):
            raise ValueError("a stack of the profile refers to a frame that it does not have")


class Report(Part):
    """What one process says about itself at one moment.

    `identity` and `stacks` may be left out while they have not changed.
    """

    process: Key
    clock: Seconds  # The host's monotonic clock. Of two reports, the later one wins.
    state: State
    started: Seconds | None = None  # The same clock when the process began.
    identity: Identity | None = None
    stacks: Threads | None = None
    steps: Annotated[list[Step], Meta(max_length=MAX_STEPS)] = msgspec.field(default_factory=list)
    spans: Annotated[tuple[Span, ...], Meta(max_length=MAX_SPANS)] = ()
    profile: Profile | None = None


class Positions(Part, array_like=True):
    """A rank's `GroupState`s as columns. A group's place in them is its place in `Details.keys`."""

    seq: Annotated[tuple[Count, ...], Meta(max_length=MAX_GROUPS)] = ()
    still: Annotated[tuple[Seconds, ...], Meta(max_length=MAX_GROUPS)] = ()
    rhythm: Annotated[tuple[Rhythm | None, ...], Meta(max_length=MAX_GROUPS)] = ()
    # For each group that is not exact, is blind or has replayed: its place, and those three.
    unusual: Annotated[
        tuple[tuple[Count, bool, bool, Count], ...], Meta(max_length=MAX_GROUPS)
    ] = ()
    # For each group whose `pending` is a send or a receive: its place, and that.
    transfers: Annotated[tuple[tuple[Count, Operation], ...], Meta(max_length=MAX_GROUPS)] = ()

    def __post_init__(self) -> None:
        if not len(self.seq) == len(self.still) == len(self.rhythm):
            raise ValueError("`seq`, `still` and `rhythm` differ in length")


# For each group of a rank, its `pending` collective and its `recent` ones.
Entries = Annotated[list[tuple[Operation | None, Recent]], Meta(max_length=MAX_GROUPS)]


class Details(Part):
    """The parts of a `State` that change slowly, and the `key` of each of its groups."""

    keys: Annotated[tuple[Word, ...], Meta(max_length=MAX_GROUPS)] = ()
    waiting: Waiting | None = None
    gpu: Gpu | None = None
    memory: Memory | None = None
    host_usage: HostUsage | None = None
    device_usage: DeviceUsage | None = None
    replicas: Annotated[tuple[Replica, ...], Meta(max_length=MAX_REPLICAS)] = ()


class Records(Part, array_like=True):
    """Consecutive `Step`s with the same metrics, as columns. The first has the index `first`."""

    names: Annotated[tuple[Word, ...], Meta(max_length=MAX_METRICS)]
    first: Count
    steps: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=MAX_STEPS)]
    # For each name, its value at each step.
    values: Annotated[tuple[tuple[float | NonFinite, ...], ...], Meta(max_length=MAX_METRICS)]

    def __post_init__(self) -> None:
        if list(map(len, self.values)) != [len(self.steps)] * len(set(self.names)):
            raise ValueError("`values` needs a value for each of its distinct names and its steps")
        if len(self.values) != len(self.names) or "\0" in "".join(self.names):
            raise ValueError("a metric's name repeats, or holds NUL")


class Brief(Report):
    """A report whose `state` lacks its groups and its details.

    `positions` and the entries that `operations` names make up the groups. `details` may be left
    out if the server has confirmed this `edition` of them.
    """

    stacks: Hash | None = None  # type: ignore[assignment]
    positions: Positions = msgspec.field(default_factory=Positions)
    operations: Hash | None = None
    records: Annotated[tuple[Records, ...], Meta(max_length=MAX_STEPS)] = ()  # As `steps`.
    edition: Count = 0
    details: Details | None = None

    def __post_init__(self) -> None:
        if len(self.records) > 1 and sum(len(each.steps) for each in self.records) > MAX_STEPS:
            raise ValueError(f"`records` may have at most {MAX_STEPS} steps")


class Batch(msgspec.Struct):
    """The body of a request: reports from one or more processes on a host.

    `stacks` and `operations` hold what its briefs name, unless their world has that already.
    """

    reports: Annotated[list[Report], Meta(max_length=MAX_REPORTS)]
    clock: Seconds | None = None  # The same clock at sending, which gives each report's age.
    briefs: Annotated[list[Brief], Meta(max_length=MAX_REPORTS)] = []
    stacks: Annotated[dict[Hash, Threads], Meta(max_length=MAX_REPORTS)] = {}
    operations: Annotated[dict[Hash, Entries], Meta(max_length=MAX_REPORTS)] = {}


class Stop(msgspec.Struct):
    """The news that a process has stood still for unusually long, and waits for no other rank."""

    process: Key


class StopReply(msgspec.Struct, omit_defaults=True):
    """The seconds between that host's briefs during the stop, if it may report sooner."""

    stop_interval: float | None = None


class Receipt(msgspec.Struct, omit_defaults=True, gc=False):
    """The server's answer to the report with this `process` and `clock`.

    `wants` lists what to send next: "identity" (nothing was stored), "whole" (the server lacks
    something that the brief left out), "stacks", "operations" or "profile". `error` means that the
    report is malformed and should not be repeated.
    """

    process: str
    clock: float
    wants: list[str] = []
    error: str | None = None


class Reply(msgspec.Struct, omit_defaults=True):
    """The answer to a batch: its receipts, and the seconds to wait before the next report.

    A server that takes briefs also says for how many seconds changed details may be held back, and
    how many to leave between the briefs at the start of an unusual stop.
    """

    interval: float
    receipts: list[Receipt]
    error: str | None = None
    details_interval: float | None = None
    stop_interval: float | None = None
