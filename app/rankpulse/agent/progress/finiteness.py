"""Remembers the step at which the loss or the gradient norm last stopped being finite."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankpulse.report.payload import Finiteness

# A loss scaler halves its scale at each overflow, so 65536 can overflow 16 times running.
_ROUTINE_OVERFLOWS = 25
# A run of bad values has ended after this many finite ones. It is reported as over only after these
# seconds too, or a fast job's run would begin and end between two reports.
_FINITE_STEPS, _SHOWN_SECONDS = 20, 10.0
_SHOWN_REPORTS = 3  # And this many intervals, since a slowed world is not checked after each.


def wire_number(value: float) -> float | str:
    """Return the value as a report carries it: NaN and infinity as text, since JSON has none."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


class FinitenessTracker:
    """Keeps, for the loss and the gradient norm, the last step seen and the latest bad run."""

    def __init__(self) -> None:
        self.loss_is_scaled = False
        self.report_interval = 1.0
        self.payload: dict[str, Finiteness] = {}
        self.partly_finite: set[int] = set()  # Steps whose bad loss had a finite micro-batch.
        self._overflows: list[int] = []
        self._finite_steps: dict[str, int] = {}  # By metric, since its last bad value.
        self._bad_at: dict[str, float] = {}

    def note(self, name: str, step: int, value: float, now: float) -> None:
        """Check one value. Metrics other than `loss` and `grad_norm` are ignored.

        Under a loss scaler, gradients overflow routinely. The norm then counts as bad only after
        `_ROUTINE_OVERFLOWS` bad values in a row, and is dated from the first of them.
        """
        if name not in ("loss", "grad_norm"):
            return
        known: Finiteness = {**self.payload.get(name, {}), "through": step}
        first: int | None = None if math.isfinite(value) else step
        if name == "grad_norm" and self.loss_is_scaled:
            self._overflows = [] if first is None else [*self._overflows, step][:_ROUTINE_OVERFLOWS]
            first = self._overflows[0] if len(self._overflows) == _ROUTINE_OVERFLOWS else None
        finite_steps = self._finite_steps.get(name, 0)
        if first is not None:
            # NaN after an overflow that had passed is worse news, and so a run of its own.
            is_worse = finite_steps > 0 and math.isnan(value) and known.get("value") != "NaN"
            if "first_bad" not in known or finite_steps >= _FINITE_STEPS or is_worse:
                known = {"through": step, "first_bad": first, "value": wire_number(value)}
            self._finite_steps[name], self._bad_at[name] = 0, now
        elif "first_bad" in known and math.isfinite(value):
            self._finite_steps[name] = finite_steps + 1
            shown_for = max(_SHOWN_SECONDS, _SHOWN_REPORTS * self.report_interval)
            if finite_steps + 1 >= _FINITE_STEPS and now - self._bad_at[name] >= shown_for:
                known["over"] = True
        self.payload[name] = known
        self._count_bad_losses(name, step, value)

    def _count_bad_losses(self, name: str, step: int, value: float) -> None:
        """Count the bad losses in a row, unless the model learns in spite of them.

        A finite norm shows that, as when one batch has spoilt a running mean. So does a finite
        micro-batch: one whose labels are all masked is NaN, and yet has no gradient.
        """
        if loss := self.payload.get("loss"):
            if math.isfinite(value) or (name == "loss" and step in self.partly_finite):
                if "first_bad" in loss:
                    loss["in_a_row"] = 0
            elif name == "loss":
                loss["in_a_row"] = loss.get("in_a_row", 0) + 1
        if name == "loss":
            self.partly_finite.discard(step)
