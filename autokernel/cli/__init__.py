"""The `autokernel` command."""

from autokernel.cli import bench, reporting, shipping, training  # noqa: F401  (each adds its commands)
from autokernel.cli.commands import app


def main() -> None:
    app(prog_name="autokernel")
