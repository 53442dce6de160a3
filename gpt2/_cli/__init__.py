"""The command line: each command, its flags, and what it prints."""
