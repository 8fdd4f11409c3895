import os
import secrets

import pytest
import sqlalchemy as sa


@pytest.fixture
def server():
    """An administrator's connection to the server that .ci/with-postgres starts."""
    if not (url := os.environ.get("AUTOKERNEL_TEST_POSTGRES")):
        pytest.skip("needs PostgreSQL: run the tests under .ci/with-postgres")
    engine = sa.create_engine(sa.make_url(url).set(drivername="postgresql+psycopg"), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        yield connection
    engine.dispose()


@pytest.fixture
def postgres(server):
    """The URL of an empty database."""
    name = f"test_{secrets.token_hex(6)}"
    server.exec_driver_sql(f"CREATE DATABASE {name}")
    yield server.engine.url.set(drivername="postgresql", database=name).render_as_string(hide_password=False)
    server.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    return request.getfixturevalue("postgres") if request.param == "postgres" else None
