"""The Python stacks that simulated ranks report, from a training script that does not exist.

They are as deep as a real job's, whose step runs under a framework and beside helper threads.
"""

from __future__ import annotations

from rankpulse.report.payload import Frame, Thread

_PYTHON = "/opt/venv/lib/python3.12"
_TORCH = f"{_PYTHON}/site-packages/torch"


def _frame(file: str, line: int, function: str, code: str = "") -> Frame:
    return {"file": file, "line": line, "function": function, "code": code}


def _wrapped(name: str, line: int) -> list[Frame]:
    """Return the frames that one of a framework's wrapping modules adds."""
    module, wrapper = f"{_TORCH}/nn/modules/module.py", f"{_PYTHON}/site-packages/engine/{name}.py"
    return [
        _frame(module, 1776, "_wrapped_call_impl", "return self._call_impl(*args, **kwargs)"),
        _frame(module, 1787, "_call_impl", "return forward_call(*args, **kwargs)"),
        _frame(wrapper, line, "forward", "outputs = self.module(*inputs, **kwargs)"),
    ]


def _helper(name: str, loop: Frame) -> Thread:
    """Return a thread that waits for work."""
    threading = f"{_PYTHON}/threading.py"
    frames = [
        _frame(threading, 1032, "_bootstrap", "self._bootstrap_inner()"),
        _frame(threading, 1075, "_bootstrap_inner", "self.run()"),
        _frame(threading, 1012, "run", "self._target(*self._args, **self._kwargs)"),
        loop,
        _frame(f"{_PYTHON}/queue.py", 180, "get", "self.not_empty.wait(remaining)"),
        _frame(threading, 359, "wait", "gotit = waiter.acquire(True, timeout)"),
    ]
    return {"name": name, "frames": frames}


_WRAPPERS = "profiling timers restarts precision sharding buckets offload recompute schedule"
_LOOP = [
    _frame("/workspace/pretrain.py", 212, "<module>", "main()"),
    _frame("/workspace/pretrain.py", 188, "main", "loss = engine(model, batches, optimizer)"),
    *(
        frame
        for line, name in enumerate(f"{_WRAPPERS} pipeline chunks graphs hooks".split(), 140)
        for frame in _wrapped(name, line)
    ),
]
_HELPERS = [
    _helper(name, _frame(f"{_PYTHON}/{file}", line, function, "item = inbox.get(timeout=5)"))
    for name, file, line, function in (
        ("Thread-1", "site-packages/torch/utils/data/_utils/pin_memory.py", 61, "do_one_step"),
        ("Thread-2", "site-packages/tensorboard/summary/writer/event_file_writer.py", 269, "_run"),
        ("Thread-3", "site-packages/engine/checkpoint_writer.py", 88, "_write"),
        ("Thread-4", "site-packages/engine/prefetch.py", 47, "_fill"),
        ("Thread-5", "site-packages/engine/telemetry/uploader.py", 112, "_upload"),
        ("Thread-6", "site-packages/engine/checkpoint_writer.py", 131, "_verify"),
        ("Thread-7", "logging/handlers.py", 1590, "_monitor"),
    )
]


def _frames(line: int, code: str, *inner: Frame) -> list[Frame]:
    """Return a main thread that is at `line` of `train_step`, with `inner` frames below that."""
    return [*_LOOP, _frame("/workspace/trainer.py", line, "train_step", code), *inner]


def _stack(line: int, code: str, *inner: Frame) -> list[Thread]:
    return [{"name": "MainThread", "frames": _frames(line, code, *inner)}, *_HELPERS]


def _blocked_in(function: str) -> Frame:
    """Return the frame of a torch.distributed function that waits for its collective."""
    return _frame(f"{_TORCH}/distributed/distributed_c10d.py", 3252, function, "work.wait()")


# A rank whose CPU has enqueued its collectives, and waits for the GPU.
RUNNING_AHEAD = _stack(97, "return loss.item()")
# A rank that waits inside a collective, under blocking wait.
BLOCKING = _stack(84, "dist.all_reduce(norm, group=group)", _blocked_in("all_reduce"))
# The culprit of a desync, in a collective that its peers did not call.
STRAY = _stack(71, "dist.broadcast(found_inf, src=0, group=group)", _blocked_in("broadcast"))
# A rank in its data loader.
LOADING = _stack(
    58,
    "batch = next(batches)",
    _frame(f"{_TORCH}/utils/data/dataloader.py", 741, "__next__", "data = self._next_data()"),
    _frame("/workspace/data/shards.py", 43, "read_shard", "block = stream.read(BLOCK_BYTES)"),
)
# A rank that saves a checkpoint.
SAVING = _stack(
    103,
    "save_checkpoint(model, step)",
    _frame("/workspace/checkpoints.py", 27, "save_checkpoint", "torch.save(state, path)"),
    _frame(f"{_TORCH}/serialization.py", 977, "save", "_save(obj, opened_zipfile)"),
)
# A rank in its forward pass.
COMPUTING = _stack(
    64,
    "loss = model(batch)",
    _frame("/workspace/model.py", 131, "attention", "scores = fused_scores(query, key)"),
)


def _sampled(line: int, *inner: Frame) -> list[Frame]:
    """Return a stack as a profile has it, with no source text."""
    return [
        {"file": each["file"], "line": each["line"], "function": each["function"]}
        for each in _frames(line, "", *inner)
    ]


def _in_model(line: int, function: str) -> list[Frame]:
    model = "/workspace/model.py"
    return _sampled(64, _frame(model, 210, "forward"), _frame(model, line, function))


_LOADER = _frame(f"{_TORCH}/utils/data/dataloader.py", 0, "__next__")
DECODING = _sampled(58, _LOADER, _frame("/workspace/data/shards.py", 71, "decode"))
# Each stack's part of a healthy step, and its share.
HEALTHY_STEP: tuple[tuple[str, float, list[Frame]], ...] = (
    ("data_loading", 0.05, DECODING),
    ("forward", 0.11, _in_model(131, "attention")),
    ("forward", 0.07, _in_model(164, "feed_forward")),
    (
        "backward",
        0.27,
        _sampled(69, _frame(f"{_TORCH}/autograd/graph.py", 829, "_engine_run_backward")),
    ),
    ("optimizer", 0.04, _sampled(91, _frame(f"{_TORCH}/optim/adam.py", 247, "step"))),
    ("waiting_for_device", 0.43, []),
    ("garbage_collection", 0.01, []),
    ("other", 0.02, _sampled(99, _frame("/workspace/reporting.py", 18, "log_step"))),
)
