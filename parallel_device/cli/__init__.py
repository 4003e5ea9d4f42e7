"""The `parallel-device` command."""

from parallel_device.cli.command import main

__all__ = ["main"]
