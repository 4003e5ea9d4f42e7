"""Searches of the interleavings of the library's real code. `scripts/test-interleavings` runs them.

A scenario is a function that starts threads and asserts. `schedule` runs it one thread at a time,
`primitives` stands in for what it would block on, and `explorer` tries every schedule in bounds.

frontrun 0.7 cannot do this: it takes a thread that waits at its own `Gate` for a deadlock, and
does not schedule the threads that the code under test starts.
"""
