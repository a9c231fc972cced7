"""Give jobs labels and a scheduler's id, and worlds a role."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("scheduler_id", sa.Text(), nullable=False, server_default=""))
    op.add_column("jobs", sa.Column("labels", sa.Text(), nullable=False, server_default="{}"))
    op.add_column("worlds", sa.Column("role", sa.Text(), nullable=False, server_default=""))
