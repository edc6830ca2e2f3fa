"""An artifact and a problem in, a Decision out. It needs numpy alone."""
