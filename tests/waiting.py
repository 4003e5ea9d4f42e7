"""A step whose devices each wait for a message in a different way."""

import parallel_device as pdev


def by_wait():
    return pdev.start(pdev.recv).wait()


def by_wait_any():
    receives = [pdev.start(pdev.recv, tag=tag) for tag in ("never", 0)]
    message = receives.pop(pdev.wait_any(receives)).wait()
    receives[0].cancel()
    return message


def by_probe():
    return pdev.recv(pdev.probe().source)


def by_done():
    receiving = pdev.start(pdev.recv)
    while not receiving.done():
        pass
    return receiving.wait()


WAYS = {"wait": by_wait, "wait_any": by_wait_any, "probe": by_probe, "done": by_done}


def wait_in_every_way(seconds):
    """One device for each way, which returns its name. One more sends that after `seconds`."""
    if pdev.rank() < len(WAYS):
        return list(WAYS.values())[pdev.rank()]()
    pdev.sleep(seconds)
    for rank, name in enumerate(WAYS):
        pdev.send(name, rank)
    return "sent"
