"""Store steps in blocks, and add what replicas, pacing and retention need."""

import json
from itertools import groupby

import msgspec
import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
RECORDS_PER_ROW = 200


def world_id(table: str, **options: bool) -> sa.Column:
    parent = sa.ForeignKey("worlds.id", name=f"fk_{table}_world_id", ondelete="CASCADE")
    return sa.Column("world_id", ID, parent, nullable=False, **options)


def upgrade() -> None:
    for table, name, kind, default in (
        ("jobs", "kept", sa.Boolean(), sa.false()),
        ("worlds", "revision", sa.BigInteger(), "0"),
        ("worlds", "report_interval", sa.Double(), "1"),
        ("worlds", "refused_at", sa.Double(), "0"),
        ("worlds", "metric_names", sa.Text(), "[]"),
        ("ranks", "revision", sa.BigInteger(), "0"),
        ("ranks", "identity_revision", sa.BigInteger(), "0"),
        ("ranks", "steps_from", sa.BigInteger(), "0"),
        ("ranks", "steps_through", sa.BigInteger(), "-1"),
        ("process_groups", "revision", sa.BigInteger(), "0"),
    ):
        op.add_column(table, sa.Column(name, kind, nullable=False, server_default=default))
    op.add_column("metrics", sa.Column("median", sa.Double()))
    op.create_table(
        "replicas",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("alive_at", sa.Double(), nullable=False),
        sa.Column("listening_since", sa.Double(), nullable=False),
    )
    op.create_table(
        "stacks",
        world_id("stacks", primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("threads", sa.Text(), nullable=False),
    )
    op.create_table(
        "partial_metrics",
        world_id("partial_metrics", primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("step", sa.BigInteger(), primary_key=True),
        sa.Column("at", sa.Double(), nullable=False, index=True),
        sa.Column("numbers", sa.LargeBinary(), nullable=False),
    )
    blocks = op.create_table(
        "step_blocks",
        sa.Column("id", ID, primary_key=True),
        world_id("step_blocks"),
        sa.Column("block", sa.Integer(), nullable=False),
        sa.Column("low", sa.BigInteger(), nullable=False),
        sa.Column("high", sa.BigInteger(), nullable=False),
        sa.Column("at", sa.Double(), index=True),
        sa.Column("summed", sa.Boolean(), nullable=False),
        sa.Column("records", sa.LargeBinary(), nullable=False),
    )
    op.create_index("ix_step_blocks_of_ranks", "step_blocks", ["world_id", "block", "high", "low"])
    op.create_index(
        "ix_step_blocks_waiting",
        "step_blocks",
        ["world_id", "id"],
        sqlite_where=sa.text("summed = 0"),
        postgresql_where=sa.text("NOT summed"),
    )
    move_steps(op.get_bind(), blocks)
    op.drop_table("steps")
    # They were stored when nothing was ever pruned, and so they never are.
    op.execute("UPDATE jobs SET kept = true")


def move_steps(connection: sa.Connection, blocks: sa.Table) -> None:
    following = sa.text(
        "SELECT position, step, metrics FROM steps WHERE rank_id = :id AND position > :last "
        f"ORDER BY position LIMIT {RECORDS_PER_ROW}"
    )
    note = sa.text("UPDATE ranks SET steps_from = :last, steps_through = :last WHERE id = :id")
    for rank in connection.execute(sa.text("SELECT id, world_id, rank FROM ranks")).all():
        place = {"id": rank.id, "last": -1}
        while rows := connection.execute(following, place).all():
            steps = [(index, step, json.loads(metrics)) for index, step, metrics in rows]
            records = [
                (names, [(rank.rank, index, step, *each.values()) for index, step, each in alike])
                for names, alike in groupby(steps, key=lambda step: tuple(step[2]))
            ]
            place["last"] = rows[-1].position
            row = {"world_id": rank.world_id, "block": rank.rank // 8, "summed": True}
            row |= {"low": rows[0].position, "high": place["last"]}
            connection.execute(
                sa.insert(blocks), row | {"records": msgspec.msgpack.encode(records)}
            )
        if place["last"] >= 0:
            connection.execute(note, place)
