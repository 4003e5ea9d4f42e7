"""The remedies that end a diagnosis. They name calls, so each API has its own."""

from typing import NamedTuple

from parallel_device.rules.rule import SAME_CALLS


class Advice(NamedTuple):
    """What to do about each kind of mistake. The defaults are for this library's API."""

    awaited_has_returned: str = (
        "Every member of a group must make each of its collectives, and every recv needs a "
        "send. Look for a loop or a branch that differs by device."
    )
    all_wait: str = (
        "Devices must make their calls in an order that fits together. "
        "To pass values round a ring, use shift."
    )
    send_waits: str = (
        "A send waits for its recv once the sender has over {megabytes} MiB or {messages:,} "
        "messages unread. Start it with pdev.start(pdev.send, ...), and wait for it after your own "
        "recv. To pass values round a ring, use shift."
    )
    unread: str = "Every send needs a recv with the same tag, in the same step."
    unfit: str = "To take a message with any tag, pass tag=pdev.ANY_TAG."
    forgotten: str = (
        "Call wait() on every operation, even after done() or wait_any, unless its cancel() has "
        "returned True. Only a receive that no message has been sent for can be cancelled."
    )
    same_calls: str = SAME_CALLS


OURS = Advice()
