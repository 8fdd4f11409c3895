"""The connection: its settings, its migrations, and clear errors for its failures."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from autokernel.errors import InputError, MachineError
from autokernel.store.tables import REVISION

BUSY_SECONDS = 60  # how long a write waits for another run's


class Database:
    """Safe to share between threads, and to open from several processes."""

    def __init__(self, url: sa.URL) -> None:
        self.name = url.database
        self.sqlite = url.get_backend_name() == "sqlite"
        self.engine = sa.create_engine(url, connect_args={"timeout": BUSY_SECONDS} if self.sqlite else {})
        if self.sqlite:
            sa.event.listen(self.engine, "connect", _configure_sqlite)

    @contextmanager
    def begin(self) -> Iterator[sa.Connection]:
        """One transaction: all of it is stored, or none."""
        try:
            with self.engine.begin() as connection:
                yield connection
        except (sa.exc.IntegrityError, sa.exc.ProgrammingError):
            raise
        except sa.exc.OperationalError as error:
            raise MachineError(
                f"The database {self.name} failed: {error.orig}.",
                "Check that its disk has free space and can be written. What was stored is kept, "
                "and `autokernel resume` continues from there.",
            ) from error
        except sa.exc.DatabaseError as error:
            raise InputError(
                f"The database {self.name} is damaged: {error.orig}.", "Move it away, or pass another --runs-dir."
            ) from error

    def migrate(self) -> None:
        with self.begin() as connection:
            if self.sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")  # the driver would run each CREATE on its own
            found = _revision(connection)
            if found == REVISION:
                return
            if found is not None and found > REVISION:
                raise InputError(
                    f"The database {self.name} was written by a newer release of autokernel.",
                    "Upgrade autokernel, or pass another --runs-dir.",
                )
            from alembic import command, config  # slow to import, and seldom needed

            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
            command.upgrade(settings, "head")


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(sa.text("SELECT version_num FROM alembic_version"))


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")  # readers never wait for a writer
    connection.execute("PRAGMA foreign_keys = ON")
