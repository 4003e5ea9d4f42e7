"""The library's own soak, which `scripts/soak` runs.

`parallel-device stress --real` disturbs a user's program, on a new device for each run. This keeps
its devices throughout, plants failures of its own, and knows how every step must end.
"""
