"""`python -m parallel_device`, which is the same as `parallel-device`."""

import sys

from parallel_device.cli import main

if __name__ == "__main__":
    sys.exit(main())
