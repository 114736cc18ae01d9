"""Runs Alembic's migrations on the connection that storage/sql/database.py gives it."""

from alembic import context

context.configure(
    connection=context.config.attributes["connection"], version_table="redraft_schema"
)
context.run_migrations()
