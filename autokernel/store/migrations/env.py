"""Alembic's entry point. It migrates the connection that `Database` hands it, inside that one's transaction."""

from alembic import context

from autokernel.store.tables import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata, render_as_batch=True)
context.run_migrations()
