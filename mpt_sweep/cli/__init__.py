"""The command line: Hydra, subcommands and messages."""
