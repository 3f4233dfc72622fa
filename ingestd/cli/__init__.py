"""The `ingestd` command: one module a subcommand."""
