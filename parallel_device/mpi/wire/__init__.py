"""What passes between the host and its workers."""
