"""Values that have a part on each device."""
