"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0001", None

BYTEWISE = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def upgrade() -> None:
    """Make every table."""
    op.create_table(
        "batch_rows",
        sa.Column("batch_id", sa.Text(), nullable=False),
        sa.Column("submit", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("session_id", BYTEWISE, nullable=False),
        sa.PrimaryKeyConstraint("batch_id", "submit", "position"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "batches",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text()),
        sa.Column("job", sa.Text()),
        sa.Column("source", sa.Text()),
        sa.Column("is_comparison", sa.Boolean()),
        sa.Column("submit", sa.BigInteger()),
        sa.Column("created_at", sa.DateTime()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "deployment",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("redis", sa.Text(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("history_through", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "history",
        sa.Column(
            "id",
            sa.BigInteger().with_variant(sa.Integer(), "sqlite"),
            autoincrement=False,
            nullable=False,
        ),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("key", sa.Text()),
        sa.Column("batch_id", sa.Text()),
        sa.Column("tenant", sa.Text()),
        sa.Column("person", sa.Text()),
        sa.Column("action", sa.Text()),
        sa.Column("status", sa.Text()),
        sa.Column("reason", sa.Text()),
        sa.Column("attempt", sa.Integer()),
        sa.Column("score", sa.Float()),
        sa.Column("model", sa.Text()),
        sa.Column("calls", sa.BigInteger()),
        sa.Column("input_tokens", sa.BigInteger()),
        sa.Column("output_tokens", sa.BigInteger()),
        sa.Column("cost", sa.BigInteger()),
        sa.Column("unpriced_calls", sa.BigInteger()),
        sa.Column("lost_calls", sa.BigInteger()),
        sa.Column("lost_tokens", sa.BigInteger()),
        sa.Column("lost_cost", sa.BigInteger()),
        sa.Column("overruns", sa.BigInteger()),
        sa.Column("source", sa.Text()),
        sa.Column("input", sa.Text()),
        sa.Column("prompt", sa.Text()),
        sa.Column("text", sa.Text()),
        sa.Column("detail", sa.Text()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "history_by_batch", "history", ["batch_id", "id"], **_where("batch_id IS NOT NULL")
    )
    op.create_index("history_by_job", "history", ["job", "id"])
    op.create_index("history_by_kind", "history", ["kind", "id"])
    op.create_index(
        "history_by_person", "history", ["person", "id"], **_where("person IS NOT NULL")
    )
    op.create_index("history_by_session", "history", ["session_id", "id"])
    op.create_index(
        "history_by_tenant", "history", ["tenant", "id"], **_where("tenant IS NOT NULL")
    )
    op.create_table(
        "job_specs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("job_version", sa.Text()),
        sa.Column("policy", sa.Text()),
        sa.Column("overrides", sa.Text()),
        sa.Column("stamp", sa.Text()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "redis_keys",
        sa.Column("name", BYTEWISE, nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "row_hashes",
        sa.Column("hash", sa.BigInteger(), nullable=False),
        sa.Column("session_id", BYTEWISE, nullable=False),
        sa.PrimaryKeyConstraint("hash", "session_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "unique_texts",
        sa.Column(
            "id",
            sa.BigInteger().with_variant(sa.Integer(), "sqlite"),
            autoincrement=False,
            nullable=False,
        ),
        sa.Column("session_id", BYTEWISE, nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("shingles", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("unique_texts_by_session", "unique_texts", ["session_id"])
    op.create_table(
        "unique_buckets",
        sa.Column("bucket", sa.BigInteger(), nullable=False),
        sa.Column("text_id", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("bucket", "text_id"),
        sqlite_with_rowid=False,
    )
    op.create_index("unique_buckets_by_text", "unique_buckets", ["text_id"])
    op.create_table(
        "sessions",
        sa.Column("id", BYTEWISE, nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("job_spec_id", sa.Text(), nullable=False),
        sa.Column("key", sa.Text()),
        sa.Column("batch_id", sa.Text()),
        sa.Column("tenant", sa.Text()),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("created_at", sa.DateTime()),
        sa.Column("updated_at", sa.DateTime()),
        sa.Column("expires_at", sa.DateTime()),
        sa.Column("reviewed", sa.Boolean(), nullable=False),
        sa.Column("decided", sa.BigInteger(), nullable=False),
        sa.Column("work_id", sa.Text()),
        sa.Column("in_redis", sa.Integer()),
        sa.Column("inbox", BYTEWISE),
        sa.Column("delivery", sa.Text),
        sa.Column("backlog_rank", sa.BigInteger()),
        sa.Column("counters", sa.Text(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("input", sa.Text()),
        sa.Column("output", sa.Text()),
        sa.Column("state", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "backlogs", "sessions", ["batch_id", "backlog_rank"], **_where("backlog_rank IS NOT NULL")
    )
    op.create_index(
        "late_deliveries", "sessions", ["delivery", "number"], **_where("delivery IS NOT NULL")
    )
    op.create_index("sessions_by_work", "sessions", ["work_id"], **_where("work_id IS NOT NULL"))
    op.create_index("inbox", "sessions", ["inbox"], **_where("inbox IS NOT NULL"))
    op.create_index(
        "inbox_by_batch", "sessions", ["batch_id", "inbox"], **_where("inbox IS NOT NULL")
    )
    op.create_index(
        "inbox_by_tenant", "sessions", ["tenant", "inbox"], **_where("inbox IS NOT NULL")
    )
    op.create_index("inbox_by_job", "sessions", ["job", "inbox"], **_where("inbox IS NOT NULL"))
    op.create_index(
        "sessions_by_batch", "sessions", ["batch_id", "number"], **_where("batch_id IS NOT NULL")
    )
    op.create_index(
        "sessions_by_expiry", "sessions", ["expires_at"], **_where("expires_at IS NOT NULL")
    )
    op.create_index("sessions_by_job", "sessions", ["job", "number"])
    op.create_index("sessions_by_number", "sessions", ["number"])
    op.create_index("sessions_by_status", "sessions", ["status", "number"])
    op.create_index(
        "sessions_by_tenant", "sessions", ["tenant", "number"], **_where("tenant IS NOT NULL")
    )
    op.create_index(
        "sessions_in_redis", "sessions", ["in_redis", "number"], **_where("in_redis IS NOT NULL")
    )
    op.create_table(
        "staged_rows",
        sa.Column("batch_id", sa.Text(), nullable=False),
        sa.Column("submit", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("row", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("batch_id", "submit", "position"),
    )
    op.create_table(
        "users",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text()),
        sa.Column("token_hash", sa.Text(), nullable=False),
        sa.Column("cookie_key", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_index("users_by_token", "users", ["token_hash"], unique=True)
    op.create_table(
        "uploads",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text()),
        sa.Column("batch_id", sa.Text()),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("submitted_at", sa.DateTime()),
        sa.Column("setup", sa.Text(), nullable=False),
        sa.Column("preview", sa.Text()),
        sa.Column("content", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("uploads_by_batch", "uploads", ["batch_id"])
