"""How collectives find their groups, and messages their receives."""
