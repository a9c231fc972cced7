"""Notes a rank's weights and its own loss at steps that all of its peers choose too.

Ranks agree on those steps without talking: a check falls on each multiple of a power of two. A rank
that chooses a larger power than its peers still shares every one of its checks with them. The
weights are sampled just before the optimizer steps. By then a sharded optimizer has sent its last
updates round, and a method that perturbs the weights for its passes has put them back. The loss is
that of the step's first backward pass.

Weights are checked only under DDP, and only while nothing suggests that they are meant to differ.
A loss is the rank's own only if no collective could have given others a share in it. Otherwise
equal losses would prove nothing, as under tensor parallelism or with a gathered batch.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

from rankpulse.agent import guard
from rankpulse.agent.collectives import graphs
from rankpulse.agent.progress import losses, tensors
from rankpulse.agent.replicas import fingerprint
from rankpulse.common.digest import digest
from rankpulse.report.limits import MAX_CHECKS, MAX_REPLICAS

if TYPE_CHECKING:
    from rankpulse.report.payload import Check, Replica

_SECONDS = 4.0  # The least time between checks, after the first few.
# Many replicas report seldom, and their latest checks must still overlap. So those are further
# apart, by a second for so many ranks, up to these seconds.
_RANKS_A_SECOND, _MOST_SECONDS = 2000, 45.0
# The fewest steps between checks, and the most sampled tensors for each, which bound a step's cost.
_FEWEST_STEPS, _TENSORS_A_STEP = 16, 2
_MAX_MODELS = 16  # That a process ever checks, since each keeps a buffer.
# DDP's communication hooks that give every rank the same gradients.
_REPLICATING_HOOKS = ("default_hooks", "powerSGD_hook")

Counters = dict[int, int]  # By the id of a process group: how many operations it has issued.


class _Taken(NamedTuple):
    """A check whose values may still be on their way from the device."""

    steps: int
    seq: int
    step: int
    sample: fingerprint.Sample | None
    loss: losses.Total | None


class Model:
    """One model that other ranks have copies or shards of, or a job that has no wrapper."""

    def __init__(self, group: Any, name: str, ordinal: int, wrapper: Any = None) -> None:
        members = sys.modules["torch.distributed"].get_process_group_ranks(group)
        self.group_id, self.name, self.size = id(group), name[:100], len(members)
        self.key = digest(f"{members} {name} {ordinal}")[:12]
        self.wrapper = weakref.ref(wrapper) if wrapper is not None else None
        self.weights: list[weakref.ref[Any]] = []  # Those that must be equal on all members.
        self.syncs = True  # Whether its last forward pass was outside `no_sync`.
        self.before_forward: Counters | None = None
        self.loss: losses.Total | None = None  # Its own, for the check that is due.
        self.sampler = fingerprint.Sampler()
        self.taken: deque[_Taken] = deque()
        self.checks: list[
            Check
        ] = []  # The first, which shows that they began equal, and the latest.

    def collect(self) -> None:
        """Turn what has arrived into checks. The agent's thread calls this."""
        while self.taken:
            steps, seq, step, sample, total = self.taken[0]
            loss = total.take() if total else None
            if (sample and not sample.has_arrived()) or (total and loss is None):
                return
            is_finite = loss is not None and math.isfinite(loss)
            weights = sample.fingerprint() if sample else None
            self.checks.append((steps, seq, step, weights, loss if is_finite else None))
            del self.checks[1 : 1 - MAX_CHECKS]
            self.taken.popleft()


class Replicas:
    """The job's threads call all but `payload`. `is_due` means that this step has a check.

    `has_loss` means that its first backward pass has begun, and `is_urgent` that the check is made
    then, and does not wait for the optimizer.
    """

    def __init__(self, with_weights: bool) -> None:
        self.is_due = True
        self._with_weights = with_weights
        self._models: list[Model] = []
        self._added: list[
            tuple[int, str]
        ] = []  # Each model's group and name, also once it is gone.
        self._steps = 0
        self._is_stopped = self.has_loss = self.is_urgent = False
        self._after_step: Counters | None = None
        self._sharding: set[int] = set()  # The ids of FSDP's groups.

    def add_ddp(self, wrapper: Any) -> None:
        """Follow a model that DDP has just wrapped."""
        module = getattr(wrapper.module, "_orig_mod", wrapper.module)  # Under torch.compile.
        if (model := self._add(wrapper.process_group, type(module).__name__, wrapper)) is None:
            return
        weights = _replicated_weights(wrapper)
        every = -(-len(weights) // fingerprint.MAX_TENSORS) or 1
        model.weights = list(map(weakref.ref, weights[::every])) if self._with_weights else []
        # The weights are equal now, if they ever will be.
        self.is_due = self.is_urgent = not self._is_stopped
        self.has_loss = False

    def add_sharded(self, group: Any) -> None:
        """Follow a process group over which FSDP shards a model."""
        if id(group) not in self._sharding:
            self._sharding.add(id(group))
            self._add(group, "")

    def stop(self) -> None:
        """Make no more checks, because the ranks' steps no longer compare."""
        self._is_stopped, self.is_due = True, False

    def note_forward(self, wrapper: Any) -> None:
        """Note that DDP is about to run its model."""
        syncs = wrapper.require_backward_grad_sync
        for model in self._models:
            if model.wrapper and wrapper is model.wrapper():
                if syncs != model.syncs and sys.modules["torch"].is_grad_enabled():
                    model.syncs = syncs
                if self.is_due and not self.has_loss:
                    model.before_forward = _counters()

    def note_step(self, steps: int, step_time: float | None) -> None:
        """Note the rank's count of optimizer steps, and decide whether the next has a check."""
        sampled, seconds = 0, _SECONDS
        for model in self._models:
            seconds = max(seconds, min(model.size / _RANKS_A_SECOND, _MOST_SECONDS))
            if not model.syncs:  # It has stepped on its own gradients, as in local SGD.
                model.weights = []
            sampled += len(model.weights)
        self._steps, self.is_due, self.has_loss = steps, False, False
        lowest_bit = steps & -steps
        if (lowest_bit >= _FEWEST_STEPS or lowest_bit == steps) and not self._is_stopped:
            is_cheap = lowest_bit * _TENSORS_A_STEP >= sampled
            is_late = is_cheap and lowest_bit * (step_time or 0) >= seconds
            if is_late or lowest_bit == steps:
                self.is_due, self._after_step = True, _counters()

    def note_loss(self, loss: Any) -> None:
        """Note the loss of a backward pass in a step that has a check. It is a tensor or None."""
        if self.has_loss or not (counters := _counters()):
            return
        self.has_loss = True
        if not self._added:
            self._add(sys.modules["torch.distributed"].group.WORLD, "")
        for model in self._models:
            tensors.discard(model.loss)
            is_own = loss is not None and self._loss_is_own(model, counters)
            value = losses.read(loss) if is_own else None
            model.loss, model.before_forward = None if value is None else losses.Total(value), None

    def check(self, step: int) -> None:
        """Make the check that is due, in the step with this number."""
        self.is_due = self.has_loss = self.is_urgent = False
        if graphs.is_capturing() or tensors.capturing() or tensors.are_traced():
            return
        counters = _counters()
        for model in self._models:
            total, model.loss = model.loss, None
            if model.group_id not in counters or len(model.taken) >= MAX_CHECKS:
                tensors.discard(total)
            elif (sample := self._sample(model)) or total:
                model.taken.append(
                    _Taken(self._steps, counters[model.group_id], step, sample, total)
                )

    def payload(self) -> list[Replica]:
        """Return each model's latest checks, for a report."""
        models = self._models
        for model in models:
            model.collect()
        return [
            {"key": model.key, "name": model.name, "size": model.size, "checks": [*model.checks]}
            for model in models
            if model.checks
        ]

    def _add(self, group: Any, name: str, wrapper: Any = None) -> Model | None:
        living = [each for each in self._models if not each.wrapper or each.wrapper() is not None]
        if len(self._added) == _MAX_MODELS:
            return None
        self._added.append((id(group), name))
        if group.size() < 2 or len(living) == MAX_REPLICAS:
            return None
        model = Model(group, name, self._added.count((id(group), name)), wrapper)
        self._models = [*living, model]
        return model

    def _loss_is_own(self, model: Model, counters: Counters) -> bool:
        """Whether the forward pass has run no collective, except FSDP's for its weights."""
        before = model.before_forward if model.wrapper else self._after_step
        if before is None:
            return False
        used = {group for group, count in counters.items() if count != before.get(group, 0)}
        return used <= self._sharding & {model.group_id}

    def _sample(self, model: Model) -> fingerprint.Sample | None:
        """Queue a sample of the model's weights, if they must be equal and the buffer is free."""
        wrapper = model.wrapper and model.wrapper()
        if not (wrapper is not None and model.weights) or any(t.sample for t in [*model.taken]):
            return None
        weights: list[Any] = [reference() for reference in model.weights]
        if _hooks_replicate(wrapper) and all(each is not None for each in weights):
            with guard.ignoring(RuntimeError, ValueError):  # As when it has been offloaded.
                return model.sampler.take(weights)
        return None


def _replicated_weights(wrapper: Any) -> list[Any]:
    """Return the weights of a model under DDP that must stay equal on all ranks."""
    # These two never call the hook that would show `no_sync`. The second is torch's `replicate`.
    if (
        getattr(wrapper, "_use_python_reducer", False)
        or type(wrapper.module).__name__ == "ParameterList"
    ):
        return []
    # An embedding with `max_norm` rescales the rows that its own rank looks up.
    modules = (each for each in wrapper.module.modules() if vars(each).get("max_norm") is not None)
    rescaled = {id(weight) for module in modules for weight in module.parameters(recurse=False)}
    weights = (each for each in wrapper._module_parameters if id(each) not in rescaled)
    return [each for each in weights if _is_plain(each, wrapper.device)]


def _is_plain(weight: Any, device: Any) -> bool:
    """Whether it is an ordinary trained weight, and not a shard or a quantised one."""
    is_ordinary = type(weight) is sys.modules["torch.nn"].Parameter and not weight.is_sparse
    is_trained = weight.requires_grad and weight.dtype.is_floating_point and weight.numel() > 0
    is_readable = weight.device == device and device.type in ("cpu", "cuda", "xpu")
    return bool(is_ordinary and is_trained and is_readable)


def _hooks_replicate(wrapper: Any) -> bool:
    """Whether each of DDP's communication hooks is known to keep the replicas equal."""
    return all(
        str(getattr(hook, "__module__", "")).endswith(_REPLICATING_HOOKS)
        and (its is None or its is wrapper.process_group or type(its).__name__ == "PowerSGDState")
        for hook, its in wrapper._comm_hooks
    )


def _counters() -> Counters:
    """Return the counter of each process group that has other members."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    found = {}
    for group in list(world.pg_map) if world else ():
        if not isinstance(group, int) and group.size() > 1:
            with guard.ignoring(AttributeError, RuntimeError):  # A backend may keep no count.
                backends = map(group._get_backend, group._device_types)
                issued = sum(each._get_sequence_number_for_group() for each in backends)
                found[id(group)] = issued + graphs.counts_of(group).replayed
    return found
