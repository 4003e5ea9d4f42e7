"""The host's side: starting workers, and a proxy for each."""
