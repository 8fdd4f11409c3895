"""`python -m autokernel`."""

from autokernel.cli import main

main()
