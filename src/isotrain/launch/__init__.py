"""Processes: the hardware they get, how they start and stop, and how they agree."""
