"""Alembic's entry point. `orchestrator_stores.db.migrate` supplies the connection or the dialect."""

from alembic import context

context.configure(**context.config.attributes["options"])
with context.begin_transaction():
    context.run_migrations()
