"""Index incidents so that counting blames, and listing a rare severity, read few of their rows."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    columns = ["opened_at", "id", "job_id", "job_name", "simulated", "recovered"]
    op.create_index("ix_incidents_by_time", "incidents", columns)
    op.drop_index("ix_incidents_opened_at", "incidents")
    mild = sa.text("severity != 'critical'")
    op.create_index(
        "ix_incidents_mild",
        "incidents",
        ["severity", "id"],
        sqlite_where=mild,
        postgresql_where=mild,
    )
