"""The limit on what a sender may have unread."""

import heapq

from parallel_device.runtime.matching.messages import Message
from parallel_device.runtime.matching.transport import Transport
from parallel_device.runtime.operation import Operation


class Buffer:
    """What one device has sent and nobody has read. It is used under the mailboxes' lock."""

    def __init__(self) -> None:
        self._bytes = self._count = 0  # of the messages that fit
        self._held: dict[int, Operation[None]] = {}  # the sends of the others, by message number
        self._sizes: list[tuple[int, int]] = []  # a heap of their bytes and numbers; some are stale

    def add(self, message: Message, send: Operation[None], limits: Transport) -> bool:
        """Return whether the message fits. If not, `send` is held until it does, or is read."""
        if not message.is_synchronous:
            if self._take_in(message.nbytes, limits):
                return True
            heapq.heappush(self._sizes, (message.nbytes, message.number))
        self._held[message.number] = send
        return False

    def remove(self, message: Message, limits: Transport) -> list[Operation[None]]:
        """Note that a message has been read, and return the sends that are done for that."""
        if message.number in self._held:
            done = [self._held.pop(message.number)]
        else:
            self._bytes -= message.nbytes
            self._count -= 1
            done = []
        while self._sizes:
            nbytes, number = self._sizes[0]
            if number in self._held:
                if not self._take_in(nbytes, limits):
                    break
                done.append(self._held.pop(number))
            heapq.heappop(self._sizes)
        return done

    def _take_in(self, nbytes: int, limits: Transport) -> bool:
        if self._count >= limits.buffer_messages or self._bytes + nbytes > limits.buffer_bytes:
            return False
        self._bytes += nbytes
        self._count += 1
        return True
