"""What the host calls."""
