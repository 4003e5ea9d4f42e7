"""The mistakes of the `failures` suite, and a file for each library that they are made in."""
