"""`python -m redraft`."""

from redraft.cli.main import main

main()
