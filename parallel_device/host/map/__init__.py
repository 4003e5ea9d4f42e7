"""`map` and `map_reduce`."""
