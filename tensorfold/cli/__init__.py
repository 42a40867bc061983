"""The tfrank command: one file a subcommand."""
