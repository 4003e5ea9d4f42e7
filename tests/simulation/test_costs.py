"""Each formula against arithmetic by hand. A link has 1 s of latency and carries 100 B/s."""

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.simulation import Cluster, Phantom, Simulator, SlowLink

NODES = {"devices_per_node": 2, "node_latency": 10, "node_bandwidth": 10}


def data(size):
    return Phantom(size, "uint8")


def clocks(fn, devices=4, faults=(), **options):
    cluster = Cluster(latency=1, bandwidth=100, **options)
    with Simulator(devices, cluster=cluster, faults=faults) as device:
        return pytest.approx(device.collect(lambda: (fn(), pdev.now())[1]))


@pytest.mark.parametrize("make", [data, lambda size: np.zeros(size, "uint8")])
@pytest.mark.parametrize(
    ("call", "algorithm", "devices", "seconds"),
    [
        (pdev.all_reduce, "ring", 4, 6 * (1 + 3)),
        (pdev.all_reduce, "ring", 3, 4 * (1 + 4)),
        (pdev.all_reduce, "ring", 1, 0),
        (pdev.all_reduce, "tree", 4, 4 * (1 + 12)),
        (pdev.all_reduce, "tree", 5, 6 * (1 + 12)),
        (pdev.all_reduce, "hierarchical", 4, 6 * (1 + 3)),
        (pdev.all_reduce, "auto", 4, 6 * (1 + 3)),
        (pdev.assert_replicated, "ring", 4, 6 * (1 + 3)),
        (pdev.all_gather, "ring", 4, 3 * (1 + 12)),
        (pdev.all_gather, "tree", 5, 3 + 4 * 12),
        (pdev.reduce_scatter, "ring", 4, 3 * (1 + 3)),
        (pdev.reduce_scatter, "tree", 4, 2 + 3 * 3),
        (pdev.broadcast, "ring", 4, 6 * (1 + 3)),
        (pdev.broadcast, "tree", 5, 3 * (1 + 12)),
        (pdev.reduce, "ring", 4, 6 * (1 + 3)),
        (pdev.reduce, "tree", 4, 2 * (1 + 12)),
        (pdev.scan, "auto", 5, 3 * (1 + 12)),
        (pdev.gather, "auto", 4, 1 + 3 * 12),
        (pdev.scatter, "auto", 4, 1 + 3 * 3),
        (pdev.all_to_all, "auto", 4, 1 + 3 * 3),
        (pdev.shift, "auto", 4, 1 + 12),
        (lambda x: pdev.shift(x, 4), "auto", 4, 0),
        (lambda x: pdev.permute(x, [(0, 1), (1, 0)]), "auto", 4, 1 + 12),
        (lambda x: pdev.halo(x, 100), "auto", 4, 1 + 2 * 1),
        (lambda x: pdev.halo(x, 100), "auto", 2, 1 + 1),
        (lambda x: pdev.route(x, np.zeros(1200, int)), "auto", 4, 1 + 3 * 12),
        (lambda x: pdev.barrier(), "ring", 8, 14),
        (lambda x: pdev.barrier(), "auto", 8, 6),
    ],
)
def test_a_collective_of_1200_bytes_on_one_node(call, algorithm, devices, seconds, make):
    assert clocks(lambda: call(make(1200)), devices, algorithm=algorithm) == [seconds] * devices


@pytest.mark.parametrize(
    ("call", "algorithm", "seconds"),
    [
        (pdev.all_reduce, "ring", 6 * (10 + 30)),
        (pdev.all_reduce, "tree", 2 * ((1 + 12) + (10 + 120))),
        (pdev.all_reduce, "hierarchical", 2 * (1 + 6) + 2 * (10 + 60)),
        (pdev.all_reduce, "auto", 2 * (1 + 6) + 2 * (10 + 60)),
        (pdev.all_gather, "hierarchical", (10 + 240) + (1 + 24)),
        (pdev.reduce_scatter, "hierarchical", (1 + 6) + (10 + 60)),
        (pdev.broadcast, "hierarchical", (10 + 120) + (1 + 12)),
        (lambda x: pdev.reduce(x, root=3), "hierarchical", (1 + 12) + (10 + 120)),
        (pdev.all_to_all, "auto", 10 + 4 * 30),
    ],
)
def test_a_collective_of_1200_bytes_on_two_nodes(call, algorithm, seconds):
    assert clocks(lambda: call(data(1200)), algorithm=algorithm, **NODES) == [seconds] * 4


def test_only_the_roots_bytes_count_in_a_broadcast():
    def run():
        pdev.broadcast(data(100 if pdev.rank() == 1 else 9999), root=1)

    assert clocks(run, 2, algorithm="tree") == [2, 2]


def test_the_way_back_of_a_route_costs_its_own_bytes():
    def run():
        rows, back = pdev.route(data(100), np.zeros(100, int))
        back(rows.astype("float16"))

    assert clocks(run) == [(1 + 3) + (1 + 6)] * 4


def test_all_to_all_costs_what_its_counts_say():
    assert clocks(lambda: pdev.all_to_all(data(1000), counts=[900, 100]), 2) == [1 + 9] * 2


def messages(*pairs):
    def run():
        for source, to in pairs:
            if pdev.rank() == source:
                pdev.send(data(200), to)
        for source, to in pairs:
            if pdev.rank() == to:
                pdev.recv(source)

    return run


@pytest.mark.parametrize(
    ("pairs", "options", "expected"),
    [
        ([(0, 1)], {}, [0, 3, 0, 0]),
        ([(0, 0)], {}, [0, 0, 0, 0]),
        ([(0, 1), (1, 0)], {}, [3, 3, 0, 0]),
        ([(0, 1), (0, 2)], {}, [0, 5, 5, 0]),
        ([(1, 0), (2, 0)], {}, [5, 0, 0, 0]),
        ([(0, 1), (2, 3)], NODES, [0, 3, 0, 3]),
        ([(0, 2)], NODES, [0, 0, 30, 0]),
        ([(0, 2), (1, 3)], NODES, [0, 0, 50, 50]),
        ([(0, 1), (2, 3)], {"faults": [SlowLink(1, 3)]}, [0, 9, 0, 3]),
    ],
)
def test_messages_of_200_bytes_share_the_links_that_they_have_in_common(pairs, options, expected):
    assert clocks(messages(*pairs), **options) == expected


def test_a_message_has_the_link_to_itself_before_and_after_another():
    def run():
        if pdev.rank():
            pdev.recv(0)
        else:
            pdev.send(data(400), 1)
            pdev.work(1)
            pdev.send(data(100), 2)

    assert clocks(run, 3) == [1, 6, 4]


def test_a_message_travels_while_its_receiver_computes():
    assert clocks(lambda: (pdev.work(9 * pdev.rank()), messages((0, 1))()), 2) == [0, 9]


@pytest.mark.parametrize(("over", "seconds"), [("dp", 2 * (10 + 2 * 10)), ("tp", 2 * (1 + 1))])
def test_groups_that_cross_nodes_together_share_the_nodes_link(over, seconds):
    def run():
        pdev.all_reduce(data(200), over=over)

    assert clocks(run, {"dp": 2, "tp": 2}, algorithm="ring", **NODES) == [seconds] * 4


def test_one_slow_link_slows_the_whole_ring():
    slow = {"faults": [SlowLink(2, 5)], "algorithm": "ring"}
    assert clocks(lambda: pdev.all_reduce(data(1200)), **slow) == [5 * 6 * (1 + 3)] * 4
