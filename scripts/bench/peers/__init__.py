"""The contenders of the `peers` suite, a file each, and what races them."""
