"""Checkpoints. Devices write and read shards; the host plans, and alone commits the manifest."""
