"""The limits of the report format. Agents keep within them, and the server enforces them."""

MAX_BODY_BYTES = 8 << 20
MAX_REPORT_BYTES = 2 << 20
MAX_REPORTS = 1024  # In one request.
MAX_WORLD_SIZE = 1 << 20
MAX_GROUPS = 256  # Of one rank.
MAX_PEERS = 64  # On each side of one batch of sends and receives.
MAX_METRICS = 64  # Names, for one rank.
MAX_LABELS = 32
MAX_ALIASES = 32
MAX_SETTINGS = 64
MAX_GAPS = 16
MAX_STEPS, MAX_SPANS = 1000, 64  # In one report.
MAX_LOCKS = 16  # File locks that one rank holds.
MAX_AWAITED_PIDS = 64  # Child processes among which the one that a rank waits for is sought.
MAX_PROFILE_STACKS, MAX_PROFILE_FRAMES, MAX_PROFILE_DEPTH = 128, 512, 48  # In one profile.
MAX_REPLICAS, MAX_CHECKS = 4, 6  # A rank's replicated models, and the latest checks of each.
MAX_LINKS, MAX_LINK_LENGTH = 4, 1000
MAX_SECONDS = 1e12
SLACK_MEMBER = r"[UW][A-Z0-9]{2,20}"  # A member's id. No other text can be a mention.
MAX_NEEDED_RANGES = 1024  # Of the ranks that a call to `new_group` waits for.

# Seconds between a rank's reports. Agents accept no interval outside these.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 0.2, 60.0
# Seconds without progress after which a rank or a group is still. A healthy job has unfinished
# operations all the time, so one counts as a wait only after this long.
STILL_AFTER = 1.0
# Where reports in a stop would be further apart than this, a suspect's witness announces the stop,
# at a random moment within these seconds.
ANNOUNCE_WITHIN = 5.0
_STALE_AFTER = 15.0  # Seconds.
# Every rank of a world of up to this many sends its profiles unasked.
_PROFILED_RANKS = 64


def sends_profiles(rank: int, size: int) -> bool:
    """Return whether a rank sends its profiles unasked. Those that do are spread evenly."""
    stride = -(-size // _PROFILED_RANKS) | 1  # Odd, so that they are not all the same local rank.
    return rank % stride == 0


def stale_after(report_interval: float) -> float:
    """Return the seconds without news after which a job or a rank is not shown as running well."""
    return max(_STALE_AFTER, 3 * report_interval)
