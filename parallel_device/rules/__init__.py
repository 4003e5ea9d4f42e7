"""What each collective means, as plain NumPy. There are no threads on this floor."""
