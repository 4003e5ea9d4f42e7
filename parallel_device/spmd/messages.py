"""Messages from one device to another, within one step."""

from typing import Any

from device_thread import checks
from parallel_device.rules import arrays, trees
from parallel_device.rules.leaves import size_in_bytes
from parallel_device.rules.mesh import Over
from parallel_device.runtime.matching import mailboxes
from parallel_device.runtime.matching.mailboxes import Tag
from parallel_device.spmd.group_call import GroupCall


def send(x: Any, to: int, *, tag: Tag = 0, over: Over = None) -> None:
    """Send a copy of the tree `x` to the member `to`, which must receive it within this step.

    It may block until the message is received, so programs must not rely on buffering.

    >>> import parallel_device as pdev
    >>> def pass_on():
    ...     return pdev.send("hello", 1) if pdev.rank() == 0 else pdev.recv(0)
    >>> with pdev.ParallelDevice(2) as device:
    ...     device.collect(pass_on)
    [None, 'hello']
    """
    with GroupCall("send", to=None, tag=None, over=over) as call:
        to = call.options["to"] = call.group.position(to, "to")
        tag = call.options["tag"] = _checked_tag(tag)
        leaves, structure = trees.flatten_data(x, "x")
        call.checkpoint(leaves)
        value = trees.unflatten(structure, [arrays.snapshot(leaf) for leaf in leaves])
        nbytes = sum(map(size_in_bytes, leaves))
        destination = call.group.ranks[to]
        mailboxes.send(mailboxes.Message(call, call.member.rank, destination, tag, value, nbytes))


def recv(
    source: int | None = None, *, tag: Tag = 0, with_source: bool = False, over: Over = None
) -> Any:
    """Receive the next message with `tag` from the member `source`, or from any if it is `None`.

    Messages arrive in order for each sender and tag. `with_source` gives `(source, value)`.
    """
    with GroupCall("recv", source=None, tag=None, over=over) as call:
        group = call.group
        sources = group.positions
        if source is not None:
            source = call.options["source"] = group.position(source, "source")
            sources = {group.ranks[source]: source}
        tag = call.options["tag"] = _checked_tag(tag)
        call.checkpoint()
        message = mailboxes.receive(call, sources, tag)
        return (sources[message.source], message.value) if with_source else message.value


def _checked_tag(tag: Any) -> Tag:
    return str(tag) if isinstance(tag, str) else checks.integer(tag, "tag, if not a string,")
