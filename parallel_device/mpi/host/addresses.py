"""Choosing the one address on which workers reach the host. Nothing here sends them a packet."""

import contextlib
import re
import socket
import struct
from collections.abc import Sequence

from device_thread.errors import UnavailableError

_LOOPBACK = "127.0.0.1"
_LOCALHOST = re.compile(r"(localhost|127(\.\d+){3})(?=:|$)")
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def choose(hosts: Sequence[str]) -> str:
    """The address for workers on `hosts` or, with none, on whichever the launcher picks."""
    # A loopback address serves only if every worker is here, so it is the last choice.
    candidates = map(_towards, hosts) if hosts else [_of_our_name(), *of_networks()]
    return next((each for each in candidates if not each.startswith("127.")), _LOOPBACK)


def for_launcher(hosts: Sequence[str], address: str | None) -> Sequence[str]:
    """`hosts` with `address` for "localhost", which MPICH would tell other machines to call."""
    found = [_LOCALHOST.match(host) for host in hosts]
    if address is None or all(found):
        return hosts
    return [
        address + host[local.end() :] if local else host
        for host, local in zip(hosts, found, strict=True)
    ]


def of_networks() -> list[str]:
    """This machine's address on each network that it has a route to, the default one first."""
    import fcntl  # which Windows lacks

    found = []
    with contextlib.suppress(OSError), open("/proc/net/route", "rb") as routes:
        for interface in dict.fromkeys(line.split()[0] for line in routes.readlines()[1:]):
            with contextlib.suppress(OSError), socket.socket() as probe:  # it may have no address
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", interface))
                found.append(socket.inet_ntoa(answer[20:24]))
    return found


def advice() -> str:
    """How to choose another, for a message."""
    known = of_networks()
    return (
        "Pass address= (--address to the command) with an address of this machine that the "
        "workers can reach." + (f" It has {', '.join(known)}." if known else "")
    )


def _of_our_name() -> str:
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return _LOOPBACK


def _towards(host: str) -> str:
    name = host.partition(":")[0]
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((name, 9))
            return str(probe.getsockname()[0])
    except OSError as error:
        raise UnavailableError(
            f"cannot reach the host {name!r}: {error}. Check its name. If only the launcher knows "
            "it, pass address= with an address of this machine that the workers can reach."
        ) from None
