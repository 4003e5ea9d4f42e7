"""Messages from one device to another, within one step."""

from typing import Any, NamedTuple

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules import arrays, trees
from parallel_device.rules.leaves import size_in_bytes
from parallel_device.rules.mesh import Over
from parallel_device.runtime.matching.messages import ANY_TAG, AnyTag, Message, Tag
from parallel_device.runtime.operation import Operation
from parallel_device.spmd.group_call import GroupCall
from parallel_device.spmd.operations import startable


class Envelope(NamedTuple):
    """What `probe` tells of a message. `source` counts within the group."""

    source: int
    tag: Tag
    nbytes: int


class _Converted(NamedTuple):
    """The value of a message some of whose leaves were given as no NumPy values."""

    tree: Any
    restorers: trees.Restorers


@startable
def send(call: GroupCall, x: Any, to: int, *, tag: Tag = 0, over: Over = None) -> Operation[None]:
    """Send a copy of the tree `x` to the member `to`, which must receive it within this step.

    Its leaves may be any objects that pickle. It may block until the message is received, so
    programs must not rely on buffering.

    >>> import parallel_device as pdev
    >>> def pass_on():
    ...     return pdev.send("hello", 1) if pdev.rank() == 0 else pdev.recv(0)
    >>> with pdev.ParallelDevice(2) as device:
    ...     device.collect(pass_on)
    [None, 'hello']
    """
    group = call.join(over)
    to, tag = group.position(to, "to"), _checked_tag(tag)
    call.options, rank = {"to": to, "tag": tag}, group.peer(to, "to")
    leaves, structure, restorers = trees.take_apart(x, "x", objects=True)
    call.checkpoint(leaves)
    value = trees.unflatten(structure, list(map(arrays.snapshot, leaves)))
    if restorers:
        value = _Converted(value, restorers)
    nbytes = sum(map(size_in_bytes, leaves))
    message = Message(call, group.context, call.rank, rank, tag, value, nbytes)
    return call.matcher.send(message)


@startable
def recv(
    call: GroupCall,
    source: int | None = None,
    *,
    tag: Tag | AnyTag = 0,
    with_source: bool = False,
    over: Over = None,
) -> Operation[Any]:
    """Receive the next message with `tag` from the member `source`, or from any if it is `None`.

    Messages arrive in order for each sender and tag, and with `ANY_TAG` for each sender.
    `with_source` gives `(source, value)`.
    """
    positions = call.join(over).positions
    receive = post_receive(call, source, tag, takes=True)
    if with_source:
        return receive.then(lambda message: (positions[message.source], _value(message)))
    return receive.then(_value)


def probe(
    source: int | None = None, *, tag: Tag | AnyTag = 0, over: Over = None, block: bool = True
) -> Envelope | None:
    """Tell the `source`, `tag` and `nbytes` of the message that `recv` would take, and leave it.

    It waits for one, unless `block=False`, which gives `None` if there is none yet.

    >>> import parallel_device as pdev
    >>> def step():
    ...     if pdev.rank():
    ...         return pdev.send("hello", 0, tag="greeting")
    ...     found = pdev.probe(tag=pdev.ANY_TAG)
    ...     return found, pdev.recv(found.source, tag=found.tag)
    >>> with pdev.ParallelDevice(2) as device:
    ...     device.collect(step)[0]
    (Envelope(source=1, tag='greeting', nbytes=5), 'hello')
    """
    with GroupCall("probe") as call:
        group = call.join(over, recorded=bool(block))
        looking = post_receive(call, source, tag, takes=False)
        if not block and looking.cancel():
            call.member.step.clock.give_way(call.rank, (group.key, *call.options.values()))
            return None
        message = call.wait(looking)
        return Envelope(group.positions[message.source], message.tag, message.nbytes)


def post_receive(call: GroupCall, source: Any, tag: Any, takes: bool) -> Operation[Message]:
    """Post a receive within the call's group, or a probe, which `takes` nothing."""
    group = call.group
    source = None if source is None else group.position(source, "source")
    tag = tag if tag is ANY_TAG else _checked_tag(tag)
    call.options = {"source": source, "tag": tag}
    rank = None if source is None else group.peer(source, "source")
    call.checkpoint()
    return call.matcher.receive(call, group, rank, tag, takes)


def _value(message: Message) -> Any:
    value = message.value
    return trees.restored(*value) if type(value) is _Converted else value


def _checked_tag(tag: Any) -> Tag:
    if type(tag) is int:
        return tag
    if tag is ANY_TAG:
        raise InvalidArgumentError(
            "ANY_TAG is for recv and probe. Send with an integer or a string."
        )
    return str(tag) if isinstance(tag, str) else checks.integer(tag, "tag, if not a string,")
