"""The time spent on each task, for budgets that are shared out among a suite's problems."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("tasks", sa.Column("seconds", sa.Double, nullable=False, server_default="0"))
