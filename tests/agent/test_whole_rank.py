"""What a still rank reports of its other threads, its children, its locks and its terminal."""

import os
import re
import subprocess

import pytest

from rankpulse.agent.witness.silence import Silence
from tests.support.processes import wait_for
from tests.support.server import Server

HELPERS = """
import fcntl, hashlib, multiprocessing, queue, subprocess, threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
def crunch(*ignored):
    while True: sum(range(50_000)); time.sleep(0.005)
def nibble(*ignored):
    while True: sum(range(50_000)); time.sleep(0.05)
def tick():
    while True: time.sleep(0.05)
def decode(*ignored):
    time.sleep(999)
def start(target, *args, **options):
    thread = threading.Thread(target=target, args=args, name="helper", **options)
    thread.start()
    return thread
CRUNCH = [sys.executable, "-Sc", "import time\\nwhile 1: sum(range(50_000)); time.sleep(0.005)"]
rankpulse.step(1)
"""


def reported(server, condition, what, rank=0):
    """Wait until the record of a rank meets a condition, and return it."""

    def record():
        return server.http.get(f"/api/v1/jobs/1/ranks/{rank}").json().get("rank")

    return wait_for(
        lambda: (r := record()) and condition(r) and r, lambda: f"{what}: {record()}", 60
    )


def still_for(seconds):
    return lambda rank: rank["state"].get("still", 0) >= seconds


WORK = {
    "another thread": "start(crunch).join()",
    "many threads": "list(ThreadPoolExecutor(32).map(nibble, range(32)))",
    "a process pool": "multiprocessing.get_context('fork').Pool(1).map(crunch, [1])",
    "a grandchild": "subprocess.run(['sh', '-c', '\"$@\"; true', 'sh', *CRUNCH])",
    "a child that only writes": (
        "os.system('while :; do head -c 100000 /dev/zero >/dev/null; sleep 0.2; done')"
    ),
    "one native call": "hashlib.pbkdf2_hmac('sha256', b'a', b'b', 2**31 - 1)",
}


@pytest.mark.parametrize("where", WORK)
def test_work_anywhere_in_a_rank_is_work(server, start_rank, where):
    start_rank(server.url, HELPERS + WORK[where])

    reported(server, lambda r: still_for(5)(r) and r["state"].get("motionless", 0) < 2, "work")


def test_threads_and_children_that_merely_tick_are_not_working(server, start_rank):
    code = """
for _ in range(100): start(tick)
subprocess.Popen(["sh", "-c", "while :; do sleep 1; done"])
start(os.system, "while :; do head -c 900000 /dev/zero >/dev/null; sleep 4; done")
decode()
"""
    start_rank(server.url, HELPERS + code)

    reported(server, lambda rank: rank["state"].get("motionless", 0) >= 5, "no work")


@pytest.mark.parametrize(("call", "works"), [("10**10**9", True), ("sleep(999)", False)])
def test_a_call_that_holds_the_gil_is_work_if_it_computes(server, start_rank, call, works):
    code = "until('go'); sleep = ctypes.PyDLL(None).sleep; exec(os.environ['CALL'])"
    rank = start_rank(server.url, HELPERS + code, env={"CALL": call})
    reported(server, still_for(1), "a report")
    (rank.log.parent / "go").touch()

    record = reported(server, lambda r: r["state"].get("frozen", {}).get("seconds", 0) > 6, "GIL")

    assert ("worked_ago" in record["state"]["frozen"]) == works


def test_a_rank_reports_though_it_forks_while_its_witness_is_started(server, start_rank):
    # The child keeps a copy of any pipe that the agent's thread has open just then.
    code = """
import _posixsubprocess, subprocess, threading
starting, forked = threading.Event(), threading.Event()
def held(start):
    return lambda *args, **options: (starting.set(), forked.wait(), start(*args, **options))[-1]
os.posix_spawn = held(os.posix_spawn)
subprocess._fork_exec = _posixsubprocess.fork_exec = held(_posixsubprocess.fork_exec)
os.environ["RANKPULSE_SERVER"] = os.environ["LATER"]
rankpulse.start()
starting.wait()
if os.fork():
    forked.set()
    rankpulse.step(2)
time.sleep(999)
"""
    start_rank("", code, env={"LATER": server.url})

    reported(server, lambda rank: rank["state"].get("step") == 2, "a report after the fork")


FOLLOWED = {
    "start(decode).join()": ("thread", "helper"),
    "start(lambda: start(decode).join()).join()": ("thread", "helper"),
    "batches = queue.Queue(); start(tick); start(decode, batches); batches.get()": (
        "thread",
        "helper",
    ),
    "pool = ThreadPoolExecutor(2, 'pool'); pool.submit(decode).result()": ("thread", "pool_0"),
    "p = multiprocessing.Process(target=decode, name='a'); p.start(); p.join()": ("process", "a"),
    "multiprocessing.Pool(3).apply(decode)": ("process", "process pool"),
    "with ProcessPoolExecutor(2) as pool: pool.submit(decode)": ("process", "process pool"),
}


@pytest.mark.parametrize("code", FOLLOWED)
def test_a_wait_is_followed_to_the_thread_or_child_and_its_stack(server, start_rank, code):
    start_rank(server.url, HELPERS + code)

    def is_followed(rank):
        index = rank["state"].get("waits_for", {}).get("stack")
        return index and rank["stacks"][index]["frames"][-1]["function"] == "decode"

    waits_for = reported(server, is_followed, "the awaited stack")["state"]["waits_for"]

    kind, name = FOLLOWED[code]
    assert waits_for["kind"] == kind and name in waits_for["what"]


BLOCKED = {
    "os.system('sleep 999; true')": ("process", "the command `sleep 999`"),
    "subprocess.Popen(['yes'], stdout=subprocess.PIPE).wait()": ("process", "a full pipe"),
    "input()": ("input", ""),
    "os.read(os.openpty()[1], 1)": ("input", ""),
    "while True: print('x' * 999)": ("output", ""),
    "while not os.path.exists('done'):\n    time.sleep(1)": ("file", ""),
    "a, b = open('x', 'w'), open('x', 'w')\nfor f in a, b: fcntl.flock(f, fcntl.LOCK_EX)": (
        "lock",
        "/x",
    ),
}


@pytest.mark.parametrize("code", BLOCKED)
def test_what_else_a_rank_is_blocked_on_is_told(server, start_rank, code):
    start_rank(server.url, HELPERS + code, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    state = reported(server, lambda rank: "waits_for" in rank["state"], "a wait")["state"]

    kind, words = BLOCKED[code]
    assert state["waits_for"]["kind"] == kind and words in state["waits_for"].get("what", "")
    assert len(state.get("locks", ())) == (kind == "lock")


EXITS = {
    # The thread polls, so it may be seen in its sleep or between two.
    "a thread": ("start(until, 'go')", "at exit for .*thread.*, which is (waiting )?in until"),
    # Registered with libc, so it runs after Python has shut down and the rank has said its last.
    "native code": (
        "libc = ctypes.CDLL(None); libc.strdup.restype = ctypes.c_void_p\n"
        "command = ctypes.c_void_p(libc.strdup(b'until [ -e go ]; do sleep 1; done'))\n"
        "libc.__cxa_atexit(libc.system, command, None)",
        "in native code",
    ),
}


@pytest.mark.parametrize("what", EXITS)
def test_a_rank_that_does_not_exit_is_a_stall_until_it_does(processes, start_rank, what):
    server, (code, words) = Server(processes), EXITS[what]
    rank = start_rank(server.url, HELPERS + code, env={"RANKPULSE_IDLE_WARNING": 3})

    assert re.search(words, server.wait_for_incident(kind="stall", culprits=[0])["summary"])
    (processes.folder / "go").touch()

    assert rank.wait(60) == 0
    server.wait_for_state("finished")
    server.wait_for_incident(kind="stall", recovered=True)


def test_a_job_declares_a_long_phase_and_sets_its_own_thresholds(processes, server, start_rank):
    code = """
with rankpulse.phase("serve", expect=float("inf")), rankpulse.phase("inner", expect="long"):
    until("go")
decode()
"""
    variables = {
        "RANKPULSE_IDLE_WARNING": 1,
        "RANKPULSE_IDLE_CRITICAL": 2,
        "RANKPULSE_WAIT_WARNING": "x",
    }
    start_rank(server.url, HELPERS + code, env=variables)
    record = reported(server, still_for(4), "a pause")

    assert server.incidents() == []
    assert [gap.partition(" is ignored")[0] for gap in record["identity"]["gaps"]] == [
        "A phase's `expect`",
        "RANKPULSE_WAIT_WARNING=x",
    ]
    (processes.folder / "go").touch()
    assert "decode" in server.wait_for_incident(severity="critical")["summary"]


def test_a_profilers_short_pause_is_not_a_stop():
    silence, seen = Silence(os.getpid()), []
    for seconds, state in [(3, "S"), (4, "t"), (9, "t"), (10, "S"), (11, "t"), (21, "t")]:
        silence.seconds = seconds
        silence.look(state)
        seen.append(silence.why)

    assert seen == [*["gil"] * 5, "stopped"]
