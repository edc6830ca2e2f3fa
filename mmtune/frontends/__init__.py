"""Other ways in than a plain call. None has tuning logic of its own."""
