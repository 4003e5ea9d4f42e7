"""Run the programs that arrive on the socket, and report what became of each."""

import importlib
import resource
import signal

import link

from failures.mistakes import kinds


def main():
    name, _, folder = link.arguments()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    module = importlib.import_module(f"failures.{name}")
    peer = module.Peer(folder)
    connection = link.connect(folder)
    while True:
        programs = connection.recv()
        if kinds(programs) & getattr(module, "LACKS", set()):
            connection.send(("lacks", None))
            continue
        run = peer.prepare(programs)
        connection.send(("ready", None))
        try:
            report = "returned", run()
        except (Exception, KeyboardInterrupt) as error:
            report = "raised", f"{type(error).__name__}: {error}"
        connection.send(report)


if __name__ == "__main__":
    main()
