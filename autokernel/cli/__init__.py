"""The `autokernel` command."""

from autokernel.cli.commands import app


def main() -> None:
    app(prog_name="autokernel")
