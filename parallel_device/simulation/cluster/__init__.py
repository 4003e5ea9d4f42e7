"""Clusters: describing, storing and measuring them."""
