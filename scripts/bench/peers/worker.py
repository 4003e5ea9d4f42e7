"""A contender's long-lived process. Between requests it is blocked on its socket."""

import ctypes
import gc
import importlib
import time

import link

from peers.cases import summary


class Worker:
    def __init__(self, name, devices, folder):
        self.module = importlib.import_module(f"peers.{name}")
        self.peer = self.module.Peer(devices, folder)
        self.ways = {}

    def prepare(self, case):
        """The keys of the ways to do `case`, or the reason why there is none."""
        if reason := getattr(self.module, "CANNOT", {}).get(case.measure):
            return reason
        self.ways = {(w.column, w.name): w for w in getattr(self.peer, case.measure)(case)}
        return list(self.ways)

    def results(self, key):
        return [summary(result) for result in self.ways[key].results()]

    def seconds(self, key, warm_ups, repeats):
        return self.ways[key].seconds(warm_ups, repeats)

    def keep(self, keys):
        self.ways = {key: self.ways[key] for key in keys}
        gc.collect()

    def release(self):
        """Give the memory of a case back to the system, even if malloc was told to keep it."""
        self.keep([])
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def processor_time(self):
        return time.process_time()


def main():
    name, devices, folder = link.arguments()
    worker = Worker(name, devices, folder)
    gc.freeze()  # or a collection would walk all of TensorFlow's or torch's modules
    connection = link.connect(folder)
    while True:
        method, args = connection.recv()
        connection.send(getattr(worker, method)(*args))


if __name__ == "__main__":
    main()
