"""Compares the checks of data-parallel replicas: weights that differ, and losses that do not.

Ranks report only their first check and their latest few, so what these show is carried on in the
history. Weights count as diverged only if the first check found them equal on every member. That
leaves out anything that was never replicated, whatever its wrapper claims.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from rankpulse.diagnosis.snapshot import Divergence, History, SameData, World
from rankpulse.report.schema import Check

TOLERANCE = 2e-4  # About the relative change of one tensor. Less is put down to rounding.
# Ranks agree if they differ by less than this share of the tolerance. Replicas that all drift apart
# cross the tolerance one by one, and those that have not yet are no majority.
_AGREEMENT = 0.01
_EQUAL_LOSSES = 3  # Checks, each with another value.
_RANKS_A_SECOND = 1000  # A larger world is compared less often than every second.

_Round = dict[int, Check]  # One check of one model, by rank.


class _Model(NamedTuple):
    key: str
    name: str
    size: int
    rounds: list[_Round]  # Oldest first.


def compare(world: World, history: History) -> None:
    """Bring the history's divergence and shared data up to date, if that is due."""
    pause = max(1, world.size / _RANKS_A_SECOND)
    if pause > 1 and (history.wait or world.ended):
        pause *= 4  # A failure's verdict comes first.
    if world.alive and history.checked_at < history.compared_at + pause:
        return
    history.compared_at, models = history.checked_at, _models(world)
    known = history.divergence
    diverged = (
        _divergence(each, known if known and known.key == each.key else None)
        for each in sorted(models, key=lambda each: not known or each.key != known.key)
    )
    history.divergence = next(filter(None, diverged), None)
    if (judged := [found for each in models if (found := _same_data(each)) is not None]) or (
        not models
    ):
        history.same_data = next((each for each in judged if each.ranks), None)


def _models(world: World) -> list[_Model]:
    about: dict[str, tuple[str, int]] = {}
    rounds: dict[str, dict[tuple[int, int], _Round]] = defaultdict(lambda: defaultdict(dict))
    for number, rank in world.ranks.items():
        for replica in rank.state.replicas:
            about[replica.key], its = (replica.name, replica.size), rounds[replica.key]
            for check in replica.checks:
                its[check.steps, check.seq][number] = check
    return [
        _Model(key, *about[key], [its[at] for at in sorted(its)])
        for key, its in rounds.items()
        if its
    ]


def _divergence(model: _Model, known: Divergence | None) -> Divergence | None:
    """Return how the model's weights differ, going on from what is `known` of it."""
    began_equal, equal_at = False, 0
    for checks in model.rounds:
        values = {n: each.weights for n, each in checks.items() if each.weights is not None}
        is_whole = len(values) >= model.size
        if 2 * len(values) <= model.size:
            continue
        check, middle = next(iter(checks.values())), sorted(values.values())[len(values) // 2]
        odd = sorted(number for number, value in values.items() if abs(value - middle) > TOLERANCE)
        began_equal |= checks is model.rounds[0] and is_whole and not odd
        if not (began_equal or known) or (known and check.steps < known.steps):
            continue
        agreeing = sum(abs(value - middle) <= _AGREEMENT * TOLERANCE for value in values.values())
        has_majority = 2 * agreeing > model.size and agreeing + len(odd) == len(values)
        if not odd and is_whole:
            known, equal_at = None, check.step if has_majority or not equal_at else equal_at
        elif odd and (has_majority or is_whole):
            known = known or Divergence(model.key, model.name, model.size, check.step, equal_at)
            known = replace(
                known,
                checks=known.checks + (check.steps > known.steps),
                steps=check.steps,
                odd=odd if has_majority else [],
                gap=max(values.values()) - min(values.values()),
            )
    return known


def _same_data(model: _Model) -> SameData | None:
    """Return the ranks whose losses were equal at every check, or None if that cannot be told."""
    whole = [
        checks
        for checks in model.rounds
        if sum(each.loss is not None for each in checks.values()) >= model.size
    ][-_EQUAL_LOSSES:]
    if len(whole) < _EQUAL_LOSSES:
        return None
    alike: dict[tuple[float, ...], list[int]] = defaultdict(list)
    for number in whole[0]:
        losses = tuple(checks[number].loss or 0.0 for checks in whole if number in checks)
        if len(set(losses)) == _EQUAL_LOSSES and all(map(_is_precise, losses)):
            alike[losses].append(number)
    losses, ranks = max(alike.items(), key=lambda item: len(item[1]), default=((), []))
    if len(ranks) < 2:
        return SameData([], model.size, 0, [])
    steps = [checks[ranks[0]].step for checks in whole]
    distinct = model.size - sum(len(each) - 1 for each in alike.values())
    return SameData(ranks, model.size, distinct, list(zip(steps, losses, strict=True)))


def _is_precise(loss: float) -> bool:
    """Whether it has more digits than a 16-bit float, whose few values often meet by chance."""
    return bool(int.from_bytes(struct.pack(">d", loss), "big") & (1 << 42) - 1)
