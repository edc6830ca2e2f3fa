"""From measurements to an artifact: calibrate, train, evaluate and export."""
