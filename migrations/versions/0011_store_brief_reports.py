"""Store the pieces of brief reports, note a slowed world's breaks, and index ranks by host."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("ranks", _required("positions", sa.Text(), server_default="null"))
    op.add_column("ranks", _required("operations", sa.Text(), server_default="null"))
    op.add_column("ranks", _required("edition", sa.BigInteger(), server_default="-1"))
    op.add_column("ranks", _required("details_revision", sa.BigInteger(), server_default="0"))
    op.add_column("worlds", _required("resumed_at", sa.Double(), server_default="0"))
    op.create_index("ix_ranks_world_id_host_rank", "ranks", ["world_id", "host", "rank"])
    op.create_table(
        "rank_details",
        _required("rank_id", _ID),
        _required("details", sa.Text()),
        sa.ForeignKeyConstraint(
            ["rank_id"], ["ranks.id"], name="fk_rank_details_rank_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("rank_id", name="pk_rank_details"),
    )
    op.create_table(
        "operations",
        _required("world_id", _ID),
        _required("name", sa.Text()),
        _required("entries", sa.Text()),
        sa.ForeignKeyConstraint(
            ["world_id"], ["worlds.id"], name="fk_operations_world_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("world_id", "name", name="pk_operations"),
    )


def _required(name: str, kind: sa.types.TypeEngine, **options: object) -> sa.Column:
    return sa.Column(name, kind, nullable=False, **options)
