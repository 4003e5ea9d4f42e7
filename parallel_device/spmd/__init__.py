"""What device code calls."""
