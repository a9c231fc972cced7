"""A metric's values across ranks at one step, in a form that later values can be added to."""

from __future__ import annotations

from typing import Any

Summary = dict[str, Any]

# Postgres raises on overflow and underflow, so means stay far from both. Records are exact.
_LARGEST, _SMALLEST = 1e150, 1e-150
_OUTLIER_AMONG, _OUTLIER_BY = 4, 0.15
_EXTREMES = ("low", "second_low", "low_rank", "high", "second_high", "high_rank")


def add(before: Summary | None, values: list[tuple[int, float | str]]) -> Summary:
    """`values` holds ranks and their values. Text stands for a value that is not finite."""
    old = before or {**dict.fromkeys(_EXTREMES), "mean": 0.0, "finite": 0, "nan": 0, "infinite": 0}
    finite = [(value, rank) for rank, value in values if not isinstance(value, str)]
    count, nan = old["finite"] + len(finite), sum(value == "NaN" for _, value in values)
    total = old["mean"] * old["finite"] + sum(min(max(v, -_LARGEST), _LARGEST) for v, _ in finite)
    new = {
        "mean": total / count if abs(total) > _SMALLEST else 0.0,
        "finite": count,
        "nan": old["nan"] + nan,
        "infinite": old["infinite"] + len(values) - len(finite) - nan,
    }
    for side in ("low", "high"):
        known = [(old[side], old[f"{side}_rank"]), (old[f"second_{side}"], None)]
        ordered = [each for each in known if each[0] is not None] + finite
        ordered.sort(key=lambda each: each[0], reverse=side == "high")
        first, second, *_ = [*ordered, (None, None), (None, None)]
        new |= {side: first[0], f"{side}_rank": first[1], f"second_{side}": second[0]}
    for side in ("low", "high"):
        new[f"band_{side}"] = new[f"second_{side}" if _is_outlier(new, side) else side]
    return new


def _is_outlier(summary: Summary, side: str) -> bool:
    """Further from the next rank than all the rest are from each other, and not by a trifle."""
    if summary["finite"] < _OUTLIER_AMONG:
        return False
    second = summary[f"second_{side}"]
    rest = abs(second - summary["high" if side == "low" else "low"])
    return bool(abs(summary[side] - second) > max(2 * rest, _OUTLIER_BY * abs(second)))
