"""Gathering measurements: specs, sweeps, the Parquet store and importers."""
