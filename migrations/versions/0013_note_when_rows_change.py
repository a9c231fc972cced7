"""Note when an incident or an account last changed, so that totals need not read them all again."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    for table in ("incidents", "accounts"):
        op.add_column(table, sa.Column("changed_at", sa.Double))
        op.create_index(f"ix_{table}_changed_at", table, ["changed_at"])
