"""One step across devices: its operations, how they match and fail, and the threads that run it."""
