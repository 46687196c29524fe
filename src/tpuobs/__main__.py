"""`python -m tpuobs` is the `tpuobs` command."""

from tpuobs.cli import main

main()
