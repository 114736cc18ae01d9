"""Every table of the database. docs/reference/operating.md explains them for analysts.

A change here needs a migration in migrations/versions/, and its number as `SCHEMA`.
"""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Float,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

SCHEMA = "0001"
AMOUNTS = (
    *("calls", "input_tokens", "output_tokens", "cost", "unpriced_calls"),
    *("lost_calls", "lost_tokens", "lost_cost", "overruns"),
)
"""The columns of `history` that count a call's usage. Money is in billionths of a dollar."""

_EPOCH = datetime(1970, 1, 1)
_BYTEWISE = Text().with_variant(Text(collation="C"), "postgresql")
_ROW_ID = BigInteger().with_variant(Integer(), "sqlite")

metadata = MetaData()


def time_of(microseconds: int) -> datetime:
    """A time as the tables hold it, which is in UTC with no zone."""
    return _EPOCH + timedelta(microseconds=microseconds)


def utc_now() -> datetime:
    """This machine's time, as the tables hold it."""
    return datetime.now(UTC).replace(tzinfo=None)


def microseconds_of(time: datetime) -> int:
    """The reverse of `time_of`, for a time with a zone."""
    return (time.astimezone(UTC).replace(tzinfo=None) - _EPOCH) // timedelta(microseconds=1)


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": text(condition), "postgresql_where": text(condition)}


deployment = Table(
    "deployment",
    metadata,
    Column("id", Text, primary_key=True),
    Column("namespace", Text, nullable=False),
    Column("redis", Text, nullable=False),  # each address that its Redis has had, one to a line
    Column("revision", BigInteger, nullable=False),  # the fencing token of the latest hand-over
    Column("history_through", BigInteger, nullable=False),
)

job_specs = Table(
    "job_specs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("job", Text, nullable=False),
    Column("job_version", Text),
    Column("policy", Text),
    Column("overrides", Text),
    Column("stamp", Text),
)

sessions = Table(
    "sessions",
    metadata,
    Column("id", _BYTEWISE, primary_key=True),
    Column("number", BigInteger, nullable=False),
    Column("job", Text, nullable=False),
    Column("job_spec_id", Text, nullable=False),
    Column("key", Text),
    Column("batch_id", Text),
    Column("tenant", Text),
    Column("status", Text, nullable=False),
    Column("reason", Text),
    Column("created_at", DateTime),
    Column("updated_at", DateTime),
    Column("expires_at", DateTime),
    Column("reviewed", Boolean, nullable=False),
    Column("decided", BigInteger, nullable=False),  # as `decided_in` in core/record.py
    Column("work_id", Text),  # only of a row that is a copy, is in the inbox or has been decided on
    Column("in_redis", Integer),  # 1 unless it is at rest. Redis may then have a newer state
    Column("inbox", _BYTEWISE),
    Column("delivery", Text),  # only if it is behind or undelivered
    Column("backlog_rank", BigInteger),
    Column("counters", Text, nullable=False),  # those of its batch that count it
    Column("size", Integer, nullable=False),
    Column("input", Text),
    Column("output", Text),
    Column("state", Text, nullable=False),
    Index("sessions_by_number", "number"),
    Index("sessions_by_status", "status", "number"),
    Index("sessions_by_job", "job", "number"),
    Index("sessions_by_tenant", "tenant", "number", **_where("tenant IS NOT NULL")),
    Index("sessions_by_batch", "batch_id", "number", **_where("batch_id IS NOT NULL")),
    Index("sessions_in_redis", "in_redis", "number", **_where("in_redis IS NOT NULL")),
    Index("sessions_by_expiry", "expires_at", **_where("expires_at IS NOT NULL")),
    Index("sessions_by_work", "work_id", **_where("work_id IS NOT NULL")),
    Index("late_deliveries", "delivery", "number", **_where("delivery IS NOT NULL")),
    Index("backlogs", "batch_id", "backlog_rank", **_where("backlog_rank IS NOT NULL")),
    Index("inbox", "inbox", **_where("inbox IS NOT NULL")),
    Index("inbox_by_job", "job", "inbox", **_where("inbox IS NOT NULL")),
    Index("inbox_by_tenant", "tenant", "inbox", **_where("inbox IS NOT NULL")),
    Index("inbox_by_batch", "batch_id", "inbox", **_where("inbox IS NOT NULL")),
)

history = Table(
    "history",
    metadata,
    Column("id", _ROW_ID, primary_key=True, autoincrement=False),  # `at` in microseconds
    Column("at", DateTime, nullable=False),
    Column("kind", Text, nullable=False),
    Column("session_id", Text, nullable=False),
    Column("job", Text, nullable=False),
    Column("key", Text),
    Column("batch_id", Text),
    Column("tenant", Text),
    Column("person", Text),
    Column("action", Text),
    Column("status", Text),
    Column("reason", Text),
    Column("attempt", Integer),
    Column("score", Float),
    Column("model", Text),
    *(Column(name, BigInteger) for name in AMOUNTS),
    Column("source", Text),  # of a previous result: a hash of what its drafts were made from
    Column("input", Text),
    Column("prompt", Text),
    Column("text", Text),
    Column("detail", Text),
    Index("history_by_session", "session_id", "id"),
    Index("history_by_job", "job", "id"),
    Index("history_by_kind", "kind", "id"),
    Index("history_by_batch", "batch_id", "id", **_where("batch_id IS NOT NULL")),
    Index("history_by_tenant", "tenant", "id", **_where("tenant IS NOT NULL")),
    Index("history_by_person", "person", "id", **_where("person IS NOT NULL")),
)

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text),
    Column("job", Text),
    Column("source", Text),
    Column("is_comparison", Boolean),
    Column("submit", BigInteger),  # whose `batch_rows` are its present rows
    Column("created_at", DateTime),
)

batch_rows = Table(
    "batch_rows",
    metadata,
    Column("batch_id", Text, primary_key=True),
    Column("submit", BigInteger, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("session_id", _BYTEWISE, nullable=False),
    sqlite_with_rowid=False,
)

staged_rows = Table(
    "staged_rows",
    metadata,
    Column("batch_id", Text, primary_key=True),
    Column("submit", BigInteger, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("size", Integer, nullable=False),
    Column("row", Text, nullable=False),
)

row_hashes = Table(
    "row_hashes",
    metadata,
    Column("hash", BigInteger, primary_key=True),
    Column("session_id", _BYTEWISE, primary_key=True),
    sqlite_with_rowid=False,
)

unique_texts = Table(
    "unique_texts",
    metadata,
    Column("id", _ROW_ID, primary_key=True, autoincrement=False),
    Column("session_id", _BYTEWISE, nullable=False),
    Column("scope", Text, nullable=False),  # a hash of its batch, its stage and its check
    Column("token", Text, nullable=False),
    Column("shingles", Text, nullable=False),
    Index("unique_texts_by_session", "session_id"),
)

unique_buckets = Table(
    "unique_buckets",
    metadata,
    Column("bucket", BigInteger, primary_key=True),
    Column("text_id", BigInteger, primary_key=True),
    Index("unique_buckets_by_text", "text_id"),
    sqlite_with_rowid=False,
)

users = Table(
    "users",
    metadata,
    Column("name", Text, primary_key=True),
    Column("role", Text, nullable=False),
    Column("tenant", Text),
    Column("token_hash", Text, nullable=False),
    Column("cookie_key", Text, nullable=False),
    Column("created_at", DateTime, nullable=False),
    Index("users_by_token", "token_hash", unique=True),
)

uploads = Table(
    "uploads",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text),
    Column("batch_id", Text),
    Column("created_at", DateTime, nullable=False),
    Column("submitted_at", DateTime),
    Column("setup", Text, nullable=False),  # a `Setup` of uploads/models.py
    Column("preview", Text),  # it goes with the content, when a row of the batch is purged
    Column("content", LargeBinary),
    Index("uploads_by_batch", "batch_id"),
)

redis_keys = Table(
    "redis_keys",
    metadata,
    Column("name", _BYTEWISE, primary_key=True),
    Column("value", Text, nullable=False),  # a hash as a JSON object, or a list
)
