"""The command line: subcommands and messages."""
