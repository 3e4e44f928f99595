"""The light agent that runs on a board, and what it shares with the host."""

__version__ = "0.3.0"
