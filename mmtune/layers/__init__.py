"""Thin layers over `mmtune.matmul`, with no tuning logic of their own."""
