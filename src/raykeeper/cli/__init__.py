"""The command line: one thin module a command, each importing its work only when it runs."""
