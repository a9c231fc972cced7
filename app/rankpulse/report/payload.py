"""The report as the agent builds it: plain dicts, which mypy checks against these types.

Each type has the name of its struct in `schema`, which says what the fields mean. The server
ignores unknown keys, so a test checks that every key here is a field there. Import this module
under `TYPE_CHECKING` only: creating its classes would slow every rank's start.
"""

from __future__ import annotations

from typing import Literal, TypedDict

Stage = Literal["starting", "joining", "running", "left"]
ThreadIn = Literal["device", "torch", "other", "spinning"]
Ranges = list[list[int]]
Grows = Literal["rank", "workers", "cgroup", "device"]
# These two travel as arrays, with the fields in the order that `schema` gives.
Check = tuple[int, int, int, float | None, float | None]
SampledStack = tuple[str, float, list[int]]


class Frame(TypedDict, total=False):
    file: str
    line: int
    function: str
    code: str


class Thread(TypedDict):
    name: str
    frames: list[Frame]


class Operation(TypedDict, total=False):
    op: str
    seq: int
    done: bool
    issued: float
    started: bool
    elements: int
    dtype: str
    p2p: bool
    to: list[int]
    source: list[int]
    expected: bool | None
    root: int
    caller: Frame
    logged_seq: int


class Rhythm(TypedDict):
    step: int
    runs: list[list[int]]


class GroupState(TypedDict, total=False):
    key: str
    seq: int
    exact: bool
    still: float
    blind: bool
    pending: Operation
    recent: list[Operation]
    rhythm: Rhythm
    replayed: int


class Freeze(TypedDict):
    why: str
    seconds: float
    stack_taken: bool
    worked_ago: float | None


class Exit(TypedDict, total=False):
    code: int | None
    signal: str
    error: str | None
    output: str
    host_oom: bool
    stack_taken: bool
    from_actor: str | None


class Raised(TypedDict):
    error: str
    stack: Thread
    phase: str | None


class Finiteness(TypedDict, total=False):
    through: int
    first_bad: int
    value: float | str
    over: bool
    in_a_row: int


class Waiting(TypedDict, total=False):
    shares: list[float]
    timed: bool
    overlaps: list[float]


class Creating(TypedDict):
    call: str
    needs: Ranges
    still: float
    number: int | None


class WaitsFor(TypedDict, total=False):
    kind: Literal["thread", "process", "lock", "store", "file", "input", "output"]
    what: str
    seconds: float
    stack: int
    pids: list[int]
    timeout: float


class Gpu(TypedDict, total=False):
    index: int | None
    utilisation: int | None
    memory_used: int | None
    memory_total: int | None
    temperature: int | None
    clock: int | None
    throttled: list[str]
    ecc_errors: int
    xids: tuple[int, ...]
    lost: bool
    unanswered_for: float
    busy_share: float | None


class Memory(TypedDict):
    used: int
    limit: int


class Growth(TypedDict, total=False):
    of: Grows
    grown: int
    seconds: float
    pids: list[int]


class HostUsage(TypedDict, total=False):
    rank: int
    workers: int
    room: Memory
    pool: str
    growth: list[Growth]


class DeviceUsage(TypedDict, total=False):
    allocated: int
    total: int
    peak: int
    growth: Growth


class Replica(TypedDict):
    key: str
    name: str
    size: int
    checks: list[Check]


class Stepping(TypedDict, total=False):
    first: int
    first_ago: float
    last_ago: float
    counted: bool
    restored: bool


class State(TypedDict, total=False):
    stage: Stage
    step: int | None
    step_time: float | None
    still: float
    motionless: float
    activity: str | None
    phase: str | None
    phase_for: float
    expected_for: float
    exiting: bool
    waits_for: WaitsFor | None
    locks: list[str]
    caught_oom_in: int
    skipped_step: int
    left_for: float
    unblocked_for: float
    in_collective: bool
    thread_in: ThreadIn | None
    new_groups: int
    creating: Creating
    groups: list[GroupState]
    unplaced_work: bool
    frozen: Freeze | None
    exit: Exit | None
    finite: dict[str, Finiteness]
    waiting: Waiting | None
    pipeline_stage: str
    gpu: Gpu
    dropped_steps: int
    raised_ago: float
    stepping: Stepping
    memory: Memory
    host_usage: HostUsage
    device_usage: DeviceUsage
    replicas: list[Replica]


class Group(TypedDict, total=False):
    key: str
    name: str
    members: Ranges
    description: str
    backend: str
    timeout: float | None


class RunIdentity(TypedDict, total=False):
    key: str
    source: Literal["named", "slurm", "kubernetes"]
    incarnation: str
    command: str


class JobIdentity(TypedDict, total=False):
    name: str
    launch: str
    owner: str
    scheduler_id: str
    labels: dict[str, str]
    run: RunIdentity | None
    alert_to: str
    slack_member: str


class WorldIdentity(TypedDict, total=False):
    rendezvous: str
    size: int
    restarts_job: bool
    timeout: float | None
    role: str
    aliases: list[str]
    standby: str | None


class Identity(TypedDict, total=False):
    job: JobIdentity
    world: WorldIdentity
    rank: int
    host: str
    pid: int
    host_kind: Literal["slurm", "kubernetes", "machine", "container"]
    cluster: str
    pod: str
    wrapper_pid: int | None
    wrapper_script: str | None
    actor: str | None
    raised: Raised | None
    device: str
    gpu: str | None
    versions: dict[str, str]
    settings: dict[str, str]
    thresholds: dict[str, float]
    witnessed: bool
    groups: list[Group]
    gaps: list[str]
    links: dict[str, str]


class Step(TypedDict):
    index: int
    step: int
    metrics: dict[str, float | str]


class Span(TypedDict, total=False):
    kind: Literal["save", "load", "evaluation"]
    began: float
    seconds: float
    step: int | None
    path: str
    complete: bool
    background: bool


class Profile(TypedDict):
    number: int
    after_step: int
    steps: int
    frames: list[Frame]
    stacks: list[SampledStack]


class Details(TypedDict, total=False):
    keys: list[str]
    waiting: Waiting | None
    gpu: Gpu
    memory: Memory
    host_usage: HostUsage
    device_usage: DeviceUsage
    replicas: list[Replica]


class Report(TypedDict, total=False):
    process: str
    clock: float
    started: float
    state: State
    identity: Identity
    stacks: list[Thread]
    steps: list[Step]
    spans: list[Span]
    profile: Profile
