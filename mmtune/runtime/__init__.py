"""Runs plans on tensors. docs/design.md follows a call through it."""
