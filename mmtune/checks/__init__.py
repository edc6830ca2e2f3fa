"""Whole calls on an open device, for `audit --values` and `verify`."""
