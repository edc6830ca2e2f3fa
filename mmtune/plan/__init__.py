"""A whole product as a list of steps, worked out with no device."""
