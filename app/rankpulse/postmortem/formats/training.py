"""What training scripts and their frameworks print."""

from __future__ import annotations

from collections.abc import Iterator

from rankpulse.postmortem import facts
from rankpulse.postmortem.facts import Fact
from rankpulse.postmortem.formats.registry import Match, reads
from rankpulse.postmortem.lines import Line

_METRIC = r"(?:[Ll]oss|[Gg]rad(?:ient)?_? norm)"


@reads(
    rf"{_METRIC}['\"]? (?:[:=]|is) -?(?:nan|NaN|inf|Inf|not finite|non-finite)\b"
    rf"|(?:NaN|Inf|[Nn]on-finite) (?:detected )?(?:in )?(?:local )?(?:forward )?{_METRIC}",
    r"(?:: -?(?:nan|inf))?",
    routine=True,
)
def non_finite(line: Line, found: Match) -> Iterator[Fact]:
    said = found[0].lower()
    value = "NaN" if "nan" in said else "infinite" if "inf" in said else "not finite"
    yield facts.NonFinite(line, "loss" if "loss" in said else "gradient norm", value)


# DeepSpeed, Megatron and Lightning.
@reads(r"dist_world_size=|using world size: |MEMBER: \d+/", r"(\d{1,6})", routine=True)
def world_size(line: Line, found: Match) -> Iterator[Fact]:
    yield facts.WorldSize(line, int(found[1]))
