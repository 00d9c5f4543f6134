"""This machine: its processes, ports and files."""
