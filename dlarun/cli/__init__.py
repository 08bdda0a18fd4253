"""The `dlarun` command: one thin module per subcommand."""
