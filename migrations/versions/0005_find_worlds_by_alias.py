"""Find a world by other spellings of its address, mark standby worlds, and keep roles."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    row_id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "aliases",
        sa.Column("world_id", row_id, nullable=False),
        sa.Column("rendezvous", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["world_id"], ["worlds.id"], name="fk_aliases_world_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("world_id", "rendezvous", name="pk_aliases"),
    )
    op.create_index("ix_aliases_rendezvous", "aliases", ["rendezvous"])
    standby = sa.Column("standby", sa.Boolean(), nullable=False, server_default=sa.false())
    op.add_column("worlds", standby)
    op.add_column("incidents", sa.Column("role", sa.Text(), nullable=False, server_default=""))
