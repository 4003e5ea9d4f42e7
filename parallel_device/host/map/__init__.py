"""`map`, `map_reduce` and `map_tasks`."""
