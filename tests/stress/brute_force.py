"""Small random programs, and their outcomes by trying every interleaving of a model network.

The model shares no code with the library. Its moves are a device's next call, the arrival of a
channel's first message, and the arrival of the news that a started send or collective is done.
"""

import functools
import random
from typing import NamedTuple

import parallel_device as pdev

FAILS = "fails"


class Call(NamedTuple):
    name: str
    peer: int | None = None  # `None` for any source
    tag: int | None = 0  # `None` for any tag
    group: tuple = ()
    key: object = None  # of a started call, or the keys of those that it is about
    value: object = None


def program(seed):
    """For each rank a list of calls, with a receive for each send."""
    rng = random.Random(seed)
    size = rng.choice([2, 3, 3, 3, 4, 4])
    ranks, lists, tags = tuple(range(size)), [[] for _ in range(size)], rng.choice([1, 2])
    starts, wild, polls = (rng.choice(p) for p in ([0, 0.3, 0.7], [0.5, 0.9], [0, 0.3, 0.6]))
    receivers = rng.choices(ranks, k=rng.randint(1, 3))

    def among(*members):
        chosen = {*members, *rng.sample(ranks, rng.choice([0, 1, size, size]))}
        return tuple(sorted(chosen))

    def add(rank, call):
        if rng.random() < starts:
            at = rng.randint(0, len(lists[rank])) if call.name == "recv" else len(lists[rank])
            lists[rank].insert(at, call._replace(key=(rank, len(lists[rank]))))
        else:
            lists[rank].append(call)

    to = None
    for number in range(rng.randint(3, 6)):
        if rng.random() < 0.12:
            group = among(*rng.sample(ranks, 2))
            for rank in group:
                add(rank, Call("barrier", group=group))
            continue
        # Often the device that has just received, so that it can send only after that match.
        source = to if to is not None and rng.random() < 0.4 else rng.choice(ranks)
        to = rng.choice([r for r in receivers if r != source] or [(source + 1) % size])
        to = source if rng.random() < 0.08 else to
        tag = rng.randrange(tags)
        add(source, Call("send", to, tag, value=(source, number)))
        sought = (None if rng.random() < wild else source), (None if rng.random() < 0.25 else tag)
        if rng.random() < 0.12:
            lists[to].append(Call("probe", *sought, among(source, to)))
        add(to, Call("recv", *sought, among(source, to)))
        for rank in source, to:
            keys = [call.key for call in lists[rank] if call.name in ("send", "recv", "barrier")]
            keys = [key for key in keys if key]
            if rng.random() < polls:
                name = rng.choice(["look", *["done", "wait_any", "cancel", "wait"] * bool(keys)])
                some = tuple(rng.sample(keys, min(len(keys), 3 if name == "wait_any" else 1)))
                lists[rank].append(Call(name, None, rng.choice([None, tag]), ranks, some))
            if rng.random() < 0.1:
                lists[rank].append(Call("swap"))
    return lists


def calls_of(calls):
    """A generator of a rank's calls, to which their results are sent."""
    calls, started, cancelled, last = list(calls), {}, [], None
    while calls:
        call = calls.pop(0)
        if call.name == "swap":  # what comes next depends on the latest result
            if (last[0] if isinstance(last, tuple) else last or 0) % 2:
                calls[:2] = calls[:2][::-1]
            continue
        if isinstance(call.key, tuple) and call.name not in ("send", "recv", "barrier"):
            call = call._replace(key=tuple(key for key in call.key if key in started))
            if not call.key and call.name != "look":
                continue
        elif call.key:
            started[call.key] = call
        last = yield call
        if call.name == "cancel" and last:
            cancelled.append(started.pop(call.key[0])._replace(key=None))
    yield from _each(cancelled)
    yield from _each(Call("wait", key=(key,)) for key in started)


def _each(calls):
    for call in calls:  # noqa: UP028 (`yield from` would pass the results on)
        yield call


# On devices


def perform(lists):
    """Device code that makes its rank's calls, and returns their results."""
    calls, operations, results = calls_of(lists[pdev.rank()]), {}, []
    try:
        while True:
            call = calls.send(results[-1] if results else None)
            results.append(_make(call, operations))
    except StopIteration:
        return tuple(results)


def _make(call, operations):
    name, group = call.name, call.group
    if name in ("done", "cancel", "wait"):
        return getattr(operations[call.key[0]], name)()
    if name == "wait_any":
        return pdev.wait_any([operations[key] for key in call.key])
    if name == "send":
        post = functools.partial(pdev.send, call.value, call.peer, tag=call.tag)
    elif name == "barrier":
        post = functools.partial(pdev.barrier, over=list(group), label="one")
    else:
        source = None if call.peer is None else group.index(call.peer)
        options = {"tag": pdev.ANY_TAG if call.tag is None else call.tag, "over": list(group)}
        if name != "recv":
            found = pdev.probe(source, block=name == "probe", **options)
            return found and (group[found.source], found.tag)
        post = functools.partial(pdev.recv, source, **options)
    if call.key is None:
        return post()
    operations[call.key] = pdev.start(post)
    return None


# In the model


class Device(NamedTuple):
    results: tuple = ()
    is_blocked: bool = False  # it has posted its current call
    mailbox: tuple = ()  # the sends whose messages have arrived
    posted: tuple = ()  # the receives without a message
    done: frozenset = frozenset()  # pairs of a key and a result; a blocking call's key is `None`
    news: frozenset = frozenset()  # the keys of the operations that are done, unknown to it
    barriers: tuple = ()  # those that it has entered, and that others have yet to


def outcomes(lists, buffered):
    """The results of all ranks in each way that the program can end, or `FAILS`."""

    @functools.cache
    def next_call(rank, results):
        calls = calls_of(lists[rank])
        try:
            return [calls.send(result) for result in (None, *results)][-1]
        except StopIteration:
            return None

    size = len(lists)
    first = (Device(),) * size, ((),) * size**2
    found, seen, pending = set(), {first}, [first]
    while pending:
        devices, channels = pending.pop()
        calls = [next_call(rank, device.results) for rank, device in enumerate(devices)]
        states = list(_moves(devices, channels, calls, buffered))
        if not states:
            is_clean = not any(calls) and not any(device.mailbox for device in devices)
            found.add(tuple(device.results for device in devices) if is_clean else FAILS)
        pending += (state for state in states if state not in seen)
        seen.update(states)
    return found


def _moves(devices, channels, calls, buffered):
    for rank, call in enumerate(calls):
        world = _World(devices, channels, buffered)
        if call is not None and world.call(rank, call):
            yield world.state()
        for key in devices[rank].news:
            world = _World(devices, channels, buffered)
            world.change(rank, news=devices[rank].news - {key})
            world.finish(rank, key, None)
            yield world.state()
    for index, channel in enumerate(channels):
        if channel:
            world = _World(devices, channels, buffered)
            world.channels[index] = channel[1:]
            world.arrive(channel[0])
            yield world.state()


def _fits(send, receive):
    source = send.value[0]
    is_from = source in receive.group if receive.peer is None else source == receive.peer
    return is_from and receive.tag in (None, send.tag)


def _without(items, item):
    at = items.index(item)
    return items[:at] + items[at + 1 :]


class _World:
    def __init__(self, devices, channels, buffered):
        self.devices, self.channels, self.buffered = list(devices), list(channels), buffered

    def state(self):
        return tuple(self.devices), tuple(self.channels)

    def change(self, rank, **fields):
        self.devices[rank] = self.devices[rank]._replace(**fields)

    def give(self, rank, result):
        self.change(rank, results=(*self.devices[rank].results, result), is_blocked=False)
        return True

    def finish(self, rank, key, result):
        if key is None:
            self.give(rank, result)
        else:
            self.change(rank, done=self.devices[rank].done | {(key, result)})

    def notify(self, rank, key):
        if key is None:
            self.give(rank, None)
        else:
            self.change(rank, news=self.devices[rank].news | {key})

    def match(self, send, receive):
        self.finish(send.peer, receive.key, send.value)
        if not self.buffered:
            self.notify(send.value[0], send.key)

    def arrive(self, send):
        device = self.devices[send.peer]
        receive = next((each for each in device.posted if _fits(send, each)), None)
        if receive is None:
            self.change(send.peer, mailbox=(*device.mailbox, send))
        else:
            self.change(send.peer, posted=_without(device.posted, receive))
            self.match(send, receive)

    def call(self, rank, call):
        """Make a device's next call, and say whether it could."""
        device = self.devices[rank]
        if device.is_blocked:
            return False
        done = dict(device.done)
        head = next((send for send in device.mailbox if _fits(send, call)), None)
        match call.name:
            case "probe" | "look":
                found = head and (head.value[0], head.tag)
                return (head or call.name == "look") and self.give(rank, found)
            case "done":
                return self.give(rank, call.key[0] in done)
            case "wait":
                return call.key[0] in done and self.give(rank, done[call.key[0]])
            case "wait_any":
                ready = [index for index, key in enumerate(call.key) if key in done]
                return ready and self.give(rank, ready[0])
            case "cancel":
                posted = tuple(each for each in device.posted if each.key != call.key[0])
                self.change(rank, posted=posted)
                return self.give(rank, posted != device.posted)
        if call.key is None:
            self.change(rank, is_blocked=True)
        else:
            self.give(rank, None)
        if call.name == "send":
            if self.buffered:
                self.finish(rank, call.key, None)
            if call.peer == rank:
                self.arrive(call)
            else:
                self.channels[rank * len(self.devices) + call.peer] += (call,)
        elif call.name == "barrier":
            self.enter(rank, call)
        elif head is None:
            self.change(rank, posted=(*device.posted, call))
        else:
            self.change(rank, mailbox=_without(device.mailbox, head))
            self.match(head, call)
        return True

    def enter(self, rank, call):
        self.change(rank, barriers=(*self.devices[rank].barriers, call))
        entered = [
            next((each for each in self.devices[member].barriers if each.group == call.group), None)
            for member in call.group
        ]
        for member, each in zip(call.group, entered, strict=True) if all(entered) else ():
            self.change(member, barriers=_without(self.devices[member].barriers, each))
            self.notify(member, each.key)
