"""Timing on a device: the timers, the correctness gate, the search and tune mode."""
