"""Timings that were taken elsewhere: measurement tables and Tracy reports."""
