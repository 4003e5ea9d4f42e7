"""From a call on the host to a step, and back to its result or error."""
