"""The tables. Times are the server's, in seconds since the epoch. Documents are JSON text."""

import time

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
    text,
)

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)
# SQLite numbers rows only in a column that is exactly INTEGER.
Id = BigInteger().with_variant(Integer(), "sqlite")


def _changed_at() -> Column[float]:
    """Return the column by which a `Kept` tally finds what has changed. Old rows have null."""
    return Column("changed_at", Double, default=time.time, onupdate=time.time, index=True)


def _parent(name: str, *, primary_key: bool = False) -> Column[int]:
    reference = ForeignKey(f"{name}s.id", ondelete="CASCADE")
    return Column(f"{name}_id", Id, reference, nullable=False, primary_key=primary_key)


def _revision(name: str = "revision") -> Column[int]:
    """A world's rises with each commit of its reports, and is stamped on the rows that changed."""
    return Column(name, BigInteger, nullable=False, server_default="0")


jobs = Table(
    "jobs",
    metadata,
    Column("id", Id, primary_key=True),
    Column("name", Text, nullable=False, index=True),
    Column("owner", Text, nullable=False),
    Column("simulated", Boolean, nullable=False),
    Column("state", Text, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("world_size", Integer, nullable=False),
    Column("step", BigInteger),
    Column("step_time", Double),
    Column("started_at", Double, nullable=False),
    Column("heard_at", Double, nullable=False),
    Column("scheduler_id", Text, nullable=False, server_default=""),
    Column("labels", Text, nullable=False, server_default="{}"),
    Column("muted_until", Double),
    Column("kept", Boolean, nullable=False, server_default=false()),  # Retention passes it over.
    # The `RunIdentity` of its latest attempt.
    Column("run", Text, nullable=False, server_default="", index=True),
    Column("incarnation", Text, nullable=False, server_default=""),
    Column("command", Text, nullable=False, server_default=""),
    Column("words", Text, nullable=False, server_default=""),  # What a search looks in.
    Column("alert_to", Text, nullable=False, server_default=""),
    Column("slack_member", Text, nullable=False, server_default=""),
    Index(None, "state", "heard_at"),
    sqlite_autoincrement=True,
)

launches = Table("launches", metadata, Column("launch", Text, primary_key=True), _parent("job"))

worlds = Table(
    "worlds",
    metadata,
    Column("id", Id, primary_key=True),
    _parent("job"),
    Column("attempt", Integer, nullable=False),
    Column("rendezvous", Text, nullable=False, index=True),
    Column("size", Integer, nullable=False),
    Column("state", Text, nullable=False),
    Column("step", BigInteger),
    Column("step_time", Double),
    Column("heard_at", Double, nullable=False),
    Column("watched", Boolean, nullable=False, index=True),
    Column("wants_operations", Boolean, nullable=False),
    Column("stacks_asked_at", Double, nullable=False, default=0),
    _revision(),
    Column("report_interval", Double, nullable=False, server_default="1"),
    Column("refused_at", Double, nullable=False, server_default="0"),  # Its last 429.
    Column("metric_names", Text, nullable=False, server_default="[]"),
    Column("history", Text, nullable=False),
    Column("role", Text, nullable=False, server_default=""),
    Column("standby", Boolean, nullable=False, server_default=false()),
    # Added to its steps to give the run's, where the agent counted from 1 after a resume.
    Column("step_offset", BigInteger, nullable=False, server_default="0"),
    Column("started_at", Double),  # Of its first process. Null in rows from before schema 0007.
    Column("first_step", BigInteger),
    Column("first_step_at", Double),  # When that step ended.
    Column("last_step_at", Double),
    Column("findings", Text, nullable=False, server_default="{}"),
    Column("profiled", Text, nullable=False, server_default="[]"),  # Ranks asked for profiles.
    Column("amiss_at", Double, nullable=False, server_default="0"),
    # The end of the last break in its reports. Noted only while it is slowed, and seldom checked.
    Column("resumed_at", Double, nullable=False, server_default="0"),
    Column("tiered_until", BigInteger, nullable=False, server_default="0"),  # As in `tiers`.
    Index(None, "job_id"),
    sqlite_autoincrement=True,
)

# Other spellings of a world's rendezvous.
aliases = Table(
    "aliases",
    metadata,
    _parent("world", primary_key=True),
    Column("rendezvous", Text, primary_key=True, index=True),
)

ranks = Table(
    "ranks",
    metadata,
    Column("id", Id, primary_key=True),
    _parent("world"),
    Column("rank", Integer, nullable=False),
    Column("host", Text, nullable=False),
    Column("process", Text, nullable=False, unique=True),
    Column("started_at", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("clock", Double, nullable=False),
    Column("identity", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("stacks", Text, nullable=False),
    Column("stacks_at", Double, nullable=False, default=0),
    _revision(),
    _revision("identity_revision"),
    Column("steps_from", BigInteger, nullable=False, server_default="0"),
    Column("steps_through", BigInteger, nullable=False, server_default="-1"),
    # After a brief report, these and its details complete `state`: see `store.world.rank_reader`.
    Column("positions", Text, nullable=False, server_default="null"),
    Column("operations", Text, nullable=False, server_default="null"),
    Column("edition", BigInteger, nullable=False, server_default="-1"),  # Of its details.
    _revision("details_revision"),
    UniqueConstraint("world_id", "rank"),
    Index(None, "world_id", "host", "rank"),
)

rank_details = Table(
    "rank_details",
    metadata,
    _parent("rank", primary_key=True),
    Column("details", Text, nullable=False),
)

views = Table(
    "views",
    metadata,
    _parent("world", primary_key=True),
    Column("view", Text, nullable=False),
    Column("waits", Text, nullable=False, server_default="[]"),  # Read only for a rank's page.
)

groups = Table(
    "process_groups",
    metadata,
    _parent("world", primary_key=True),
    Column("key", Text, primary_key=True),
    Column("definition", Text, nullable=False),
    _revision(),
)

stacks = Table(
    "stacks",
    metadata,
    _parent("world", primary_key=True),
    Column("name", Text, primary_key=True),
    Column("threads", Text, nullable=False),
)

operations = Table(
    "operations",
    metadata,
    _parent("world", primary_key=True),
    Column("name", Text, primary_key=True),
    Column("entries", Text, nullable=False),
)

step_blocks = Table(
    "step_blocks",
    metadata,
    Column("id", Id, primary_key=True),
    _parent("world"),
    Column("block", Integer, nullable=False),
    Column("low", BigInteger, nullable=False),  # The range of its records' indexes.
    Column("high", BigInteger, nullable=False),
    Column("at", Double, index=True),  # Null for one that stays as long as its job.
    Column("summed", Boolean, nullable=False),
    Column("records", LargeBinary, nullable=False),
    Index("ix_step_blocks_of_ranks", "world_id", "block", "high", "low"),
    Index(
        "ix_step_blocks_waiting",
        "world_id",
        "id",
        sqlite_where=text("summed = 0"),
        postgresql_where=text("NOT summed"),
    ),
)

# Each metric's values across ranks, so that a chart's cost does not grow with the job's size.
metrics = Table(
    "metrics",
    metadata,
    _parent("world", primary_key=True),
    Column("name", Text, primary_key=True),
    Column("step", BigInteger, primary_key=True),
    *(
        Column(f"{kind}{side}", Double)
        for side in ("low", "high")
        for kind in ("", "second_", "band_")
    ),
    Column("low_rank", Integer),
    Column("high_rank", Integer),
    Column("mean", Double, nullable=False),
    Column("finite", Integer, nullable=False),
    Column("nan", Integer, nullable=False),
    Column("infinite", Integer, nullable=False),
    Column("median", Double),
    sqlite_with_rowid=False,
)

# The same for `width` steps from `start`, so that its cost does not grow with the job's length.
metric_tiers = Table(
    "metric_tiers",
    metadata,
    _parent("world", primary_key=True),
    Column("name", Text, primary_key=True),
    Column("width", Integer, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("first_step", BigInteger, nullable=False),
    Column("last_step", BigInteger, nullable=False),
    *(Column(name, Double) for name in ("band_low", "mean", "band_high")),
    Column("means", Integer, nullable=False),  # How many steps `mean` is the mean of.
    *(Column(name, BigInteger, nullable=False) for name in ("nan", "infinite")),
    *(Column(name, BigInteger) for name in ("nan_at", "infinite_at")),
    *(Column(side, Double) for side in ("low", "high")),  # Its furthest outliers, if it has any.
    *(Column(f"{side}_step", BigInteger) for side in ("low", "high")),
    sqlite_with_rowid=False,
)

# The values so far of a step that some ranks have yet to report, for its median.
partial_metrics = Table(
    "partial_metrics",
    metadata,
    _parent("world", primary_key=True),
    Column("name", Text, primary_key=True),
    Column("step", BigInteger, primary_key=True),
    Column("at", Double, nullable=False, index=True),
    Column("numbers", LargeBinary, nullable=False),
)

# The state of the detectors that follow a world's loss and step time.
detectors = Table(
    "detectors", metadata, _parent("world", primary_key=True), Column("state", Text, nullable=False)
)

# Memory and GPUs across a world's ranks, over time.
readings = Table(
    "readings",
    metadata,
    _parent("world", primary_key=True),
    Column("tick", BigInteger, primary_key=True),
    Column("at", Double, nullable=False),
    Column("gauges", Text, nullable=False),
)

profiles = Table(
    "profiles",
    metadata,
    _parent("world", primary_key=True),
    Column("rank", Integer, primary_key=True),
    Column("slot", Integer, primary_key=True),
    Column("number", BigInteger, nullable=False),
    Column("at", Double, nullable=False, index=True),
    Column("after_step", BigInteger, nullable=False),
    Column("stage", Text, nullable=False),
    Column("is_new", Boolean, nullable=False),  # No era has it yet.
    Column("profile", Text, nullable=False),
)

profile_eras = Table(
    "profile_eras",
    metadata,
    Column("id", Id, primary_key=True),
    _parent("world"),
    Column("after_step", BigInteger, nullable=False),
    Column("last_step", BigInteger, nullable=False),
    Column("profile", Text, nullable=False),
    Index(None, "world_id"),
)

# Saves, loads and evaluations, each merged across the world's ranks.
spans = Table(
    "spans",
    metadata,
    _parent("world", primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("step", BigInteger, primary_key=True),  # 0 before the first step.
    Column("background", Boolean, primary_key=True),
    Column("began_at", Double, nullable=False),
    Column("ended_at", Double, nullable=False),
    Column("path", Text, nullable=False),
    Column("complete", Boolean, nullable=False),
)

# Whose hours the `periods` are. No foreign key: the account outlives its job.
accounts = Table(
    "accounts",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),  # The job's.
    Column("name", Text, nullable=False),
    Column("owner", Text, nullable=False),
    Column("labels", Text, nullable=False),
    Column("simulated", Boolean, nullable=False),
    Column("through", Double, nullable=False),  # The job's `heard_at` when it was drawn up.
    Column("drawn_up_at", Double, nullable=False),
    Column("hosts", Text, nullable=False),  # By attempt, each host's number of devices.
    _changed_at(),
)

# What a job did from one moment to another. A job's periods follow each other without a gap.
periods = Table(
    "periods",
    metadata,
    _parent("account", primary_key=True),
    Column("began_at", Double, primary_key=True),
    Column("ended_at", Double, nullable=False, index=True),
    Column("attempt", Integer, nullable=False),
    Column("activity", Text, nullable=False),
    Column("devices", Integer, nullable=False),
    Column("incident_id", Id),  # The one that the time was lost to.
)

replicas = Table(
    "replicas",
    metadata,
    Column("name", Text, primary_key=True),
    Column("alive_at", Double, nullable=False),
    Column("listening_since", Double, nullable=False),
)

_OPEN = "resolved_at IS NULL AND ended_at IS NULL"
MILD = "severity != 'critical'"
# No foreign keys: an incident outlives its job.
incidents = Table(
    "incidents",
    metadata,
    Column("id", Id, primary_key=True),
    Column("job_id", Id, nullable=False, index=True),
    Column("job_name", Text, nullable=False),
    Column("simulated", Boolean, nullable=False),
    Column("world_id", Id, nullable=False, index=True),
    Column("world_size", Integer, nullable=False),
    Column("step", BigInteger),
    Column("topic", Text, nullable=False),  # "failure", or an advisory's kind.
    Column("kind", Text, nullable=False),
    Column("severity", Text, nullable=False),
    Column("opened_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("resolved_at", Double),
    Column("ended_at", Double),
    Column("verdict", Text, nullable=False),
    Column("timeline", Text, nullable=False),
    Column("picture", Text, nullable=False),
    Column("muted_until", Double),
    Column("recovered", Boolean, nullable=False, server_default=false()),
    Column("aborted_at", Double),
    Column("outputs", Text, nullable=False, server_default="{}"),  # By host.
    Column("role", Text, nullable=False, server_default=""),
    Column("abort", Text, nullable=False, server_default="{}"),  # What `rankpulse run` did.
    Column("checkpoint", Text),  # The job's last one, for a failure.
    Column("gpu_hours_lost", Double),  # The sum of its `periods`.
    Column("owner", Text, nullable=False, server_default="", index=True),
    Column("scheduler_id", Text, nullable=False, server_default=""),
    Column("labels", Text, nullable=False, server_default="{}"),
    Column("culprit_hosts", Text, nullable=False, server_default="[]"),
    Column("silent", Boolean, nullable=False, server_default=false()),
    Column("job_deleted_at", Double),
    _changed_at(),
    # It has all that counting blames needs, so that the large rows are not read.
    Index(
        "ix_incidents_by_time", "opened_at", "id", "job_id", "job_name", "simulated", "recovered"
    ),
    Index(None, "kind"),
    # Partial, or SQLite would choose it to find one job's critical incidents.
    Index(
        "ix_incidents_mild", "severity", "id", sqlite_where=text(MILD), postgresql_where=text(MILD)
    ),
    Index("ix_incidents_open", "id", sqlite_where=text(_OPEN), postgresql_where=text(_OPEN)),
    sqlite_autoincrement=True,
)

blames = Table(
    "blames",
    metadata,
    _parent("incident", primary_key=True),
    Column("host", Text, primary_key=True),
    Column("device", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("host_kind", Text),  # As in `Identity`. Null if the agent did not say.
    Column("cluster", Text, nullable=False, server_default=""),
    Column("reason", Text),  # Why the node is suspect. Null if that was not recorded.
)

# An operator has repaired these, so that their earlier blames no longer count.
cleared_hosts = Table(
    "cleared_hosts",
    metadata,
    Column("host", Text, primary_key=True),
    Column("cleared_at", Double, nullable=False),
    Column("note", Text, nullable=False),
)

alerts = Table(
    "alerts",
    metadata,
    Column("id", Id, primary_key=True),
    Column("key", Text, nullable=False),
    _parent("incident"),
    Column("job_id", Id, nullable=False, index=True),
    Column("destination", Text, nullable=False),  # Its name. The URL is never stored.
    Column("event", Text, nullable=False),
    Column("series", Text, nullable=False, index=True),
    Column("status", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("error", Text),
    Column("folded", Integer, nullable=False),
    Column("queued_at", Double, nullable=False),
    Column("held_until", Double, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("paused_until", Double),
    Column("settled_at", Double),
    Column("first_tried_at", Double),
    Column("tried_at", Double),
    Column("told_state", Text),
    Column("told_cause", Text),
    Index(None, "incident_id"),
    Index(None, "destination", "tried_at"),
    Index(None, "destination", "status"),
    sqlite_autoincrement=True,
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Id, primary_key=True),
    Column("name", Text, nullable=False),
    Column("scope", Text, nullable=False),
    Column("digest", Text, nullable=False, unique=True),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
    Column("owner", Text, nullable=False, server_default=""),
    sqlite_autoincrement=True,
)

sessions = Table(
    "sessions",
    metadata,
    Column("digest", Text, primary_key=True),
    _parent("token"),
    Column("expires_at", Double, nullable=False),
)
