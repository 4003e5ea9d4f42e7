"""How an mpi4py program's mistakes are reported."""

import re
import traceback

import pytest

import parallel_device as pdev
from parallel_device.compat import mpi4py_program
from parallel_device.simulation import Cluster, Simulator
from parallel_device.stress import explore
from tests.mpi.ranks import assert_gone

FOR_EVER = "__import__('signal').pause()"


def lines_of(error):
    frames = traceback.extract_tb(error.__traceback__)
    return [(frame.lineno, frame.name) for frame in frames if frame.filename.endswith("solver.py")]


def kinds(name, devices=2, runs=4, **options):
    report = explore(mpi4py_program(name), devices=devices, runs=runs, **options)
    return [failure.kind for failure in report.failures]


def test_an_exception_ends_ranks_that_wait_and_ranks_that_compute(run):
    with pytest.raises(ZeroDivisionError) as raised:
        run(
            """
            def share(x):
                return 1 / x
            comm.barrier()
            if rank == 0:
                comm.recv()
            while rank == 1:
                pass
            share(0)
            """,
            devices=3,
        )
    assert lines_of(raised.value) == [(9, "<module>"), (3, "share")]
    assert [each.state for each in pdev.outcomes(raised.value)] == [*["cancelled"] * 2, "failed"]


def test_an_exception_keeps_its_name_base_text_notes_and_cause(run):
    with pytest.raises(KeyError) as raised:
        run(
            """
            class Lost(KeyError):
                def __init__(self, a, b):
                    self.lock = __import__("threading").Lock()
                def __str__(self):
                    return "in the post"
            try:
                open("no such file")
            except OSError as error:
                error.add_note("a note")
                raise Lost(1, 2) from error
            """,
            devices=1,
        )
    assert traceback.format_exception_only(raised.value)[0] == "Lost: in the post\n"
    cause = raised.value.__cause__
    assert (type(cause), cause.filename) == (FileNotFoundError, "no such file")
    assert (cause.__notes__, lines_of(cause)) == (["a note"], [(8, "<module>")])


@pytest.mark.parametrize(
    ("text", "kind", "words"),
    [
        ("x = (", SyntaxError, "never closed"),
        ("raise ExceptionGroup('two', [KeyError(1), OSError()])", ExceptionGroup, "^two\n"),
        ("b'\\xff'.decode()", UnicodeDecodeError, "byte 0xff"),
        ("raise ValueError(np.arange(2), lambda: 0)", ValueError, r"array\(\[0, 1\]\)"),
        ("comm.send(1, 5)", RuntimeError, "Invalid rank: dest=5 is not in a communicator of size"),
        ("comm.Send([np.ones(2), 3], 0)", ValueError, "buffer has only 16"),
        ("comm.Gatherv(np.ones(1), [np.ones(1), [1], [1], 'd'])", ValueError, "from 8 to 16"),
        ("comm.Gather(np.ones(2), np.ones(1))", RuntimeError, "truncated: in Gather.*float64.1."),
        ("r = comm.irecv(); MPI.Finalize(); r.test()", RuntimeError, "after MPI.Finalize"),
        ("MPI.Request.Waitall(iter([comm.irecv()]))", TypeError, "has no len"),
        ("comm.bsend(1, 0)", RuntimeError, "Attach_buffer"),
        ("MPI.Finalize(); comm.barrier()", RuntimeError, "after MPI.Finalize"),
    ],
)
@pytest.mark.slow
def test_errors_of_many_kinds_arrive(run, text, kind, words):
    with pytest.raises(kind, match=words) as raised:
        run(text, devices=1)
    assert kind is SyntaxError or lines_of(raised.value) == [(2, "<module>")]


@pytest.mark.parametrize(
    ("use", "name"),
    [
        ("MPI.Win.Allocate(8, comm=comm)", "MPI.Win.Allocate"),
        ("MPI.File.Open(comm, 'f', MPI.MODE_WRONLY | MPI.MODE_CREATE)", "MPI.File.Open"),
        ("MPI.DOUBLE.Create_vector(1, 1, 1)", "Create_vector"),
        ("MPI.COMM_SELF.Spawn('x')", "Spawn"),
        ("comm.py2f()", "py2f"),
        ("comm.handle", "handle"),
        ("MPI._addressof(comm)", "_addressof"),
        ("MPI.ERR_IO", "ERR_IO"),
        ("comm.Send_init(b'', 0)", "Send_init"),
        ("comm.Irecv(np.ones(1)).Free()", "Free of the open Irecv"),
        ("from mpi4py.futures import MPIPoolExecutor", "mpi4py.futures"),
        ("from mpi4py.util import pkl5", "pkl5"),
        ("from mpi4py.util.dtlib import *; from_numpy_dtype('i,d')", "derived datatype"),
        (
            "face = {'data': (8, False), 'typestr': '<f8', 'shape': (1,)}; "
            "comm.Send(type('Array', (), {'__cuda_array_interface__': face})(), 0)",
            "GPU",
        ),
    ],
)
@pytest.mark.slow
def test_what_is_not_covered_is_refused_by_name(run, use, name):
    with pytest.raises(NotImplementedError, match=name) as raised:
        run(use, devices=1)
    assert lines_of(raised.value) == [(2, "<module>")]


def test_a_deadlock_shows_mpi4pys_calls_and_the_scripts_lines(run):
    with pytest.raises(pdev.DeadlockError) as raised:
        run(
            """
            def fetch(twin):
                request = twin.Irecv(np.ones(1), 1, tag=7)
                request.Wait()
            twin = comm.Dup()
            comm.ssend(1, 0) if rank else fetch(twin)
            """
        )
    assert re.sub(" +", " ", str(raised.value)).splitlines()[1:3] == [
        " CPU:0 waits for CPU:1 in Irecv(source=1, tag=7) on the Dup of solver.py:5 in <module> "
        "solver.py:4 in fetch, started at solver.py:3 in fetch",
        " CPU:1 waits for CPU:0 in ssend(dest=0, tag=0) solver.py:6 in <module>",
    ]
    assert "pdev" not in str(raised.value)
    assert lines_of(raised.value) == [(6, "<module>"), (4, "fetch")]


@pytest.mark.parametrize(
    ("first", "second", "shown"),
    [
        ("bcast(1)", "Bcast(x)", "Bcast(root=0)"),
        ("gather(1)", "allgather(1)", "allgather()"),
        ("scatter([1, 2])", "scatter([1, 2], root=1)", "scatter(root=1)"),
        ("allreduce(1)", "allreduce(1, MPI.MAX)", "allreduce(op=MAX)"),
        ("Scan(x, +x)", "Scan(x[:1], +x[:1])", "Scan(float64[1], op=SUM)"),
        ("Barrier()", "Ibarrier().Wait()", "Ibarrier()"),
        ("Dup()", "Split()", "Split()"),
        ("Create_cart([2])", "Create_cart([1, 2])", "dims=[1, 2]"),
    ],
)
@pytest.mark.slow
def test_a_mismatch_shows_both_calls(run, first, second, shown):
    with pytest.raises(pdev.MismatchError, match="disagree on the call") as raised:
        run(f"x = np.ones(2)\nif rank == 0: comm.{first}\nelse: comm.{second}")
    _, ours, theirs, _ = str(raised.value).splitlines()
    assert first.partition("(")[0] in ours and "solver.py:3" in ours
    assert shown in theirs and "solver.py:4" in theirs


def test_the_two_spellings_of_barrier_match(run):
    assert run("comm.barrier() if rank else comm.Barrier()") == [[], []]


LET_PASS = {
    "if rank: comm.send(1, 0)\ncomm.barrier()": "left a message unread",
    "if rank:\n    comm.recv()\n    comm.send(1, 0)\nelse: comm.send(1, 1)": "a message unread",
    "comm.isend(1, 1 - rank)\ncomm.recv()": "without waiting",
    "comm.irecv()": "without waiting",
    "request = comm.Ibcast(np.ones(1))\nif rank: request.Wait()": "without waiting",
    "comm.Bcast(np.ones(1, 'dl'[rank]))": "bytes of float64 from rank 0 for int64",
    "comm.Bcast(np.ones(1 + rank))": "gets only 8",
    "comm.Bcast([np.arange(2), MPI.DOUBLE])": "array of int64 is passed as MPI_DOUBLE",
    "comm.Bcast([np.arange(2), MPI.INT])": "array of int64 is passed as MPI_INT",
    "comm.Allgatherv(np.ones(2), [np.ones(4), 2, [1, 0], 'd'])": "blocks of recvbuf overlap",
    "comm.send(1, 0) if rank else comm.Recv(np.ones(9))": "gets a pickle from rank 1",
}


@pytest.mark.parametrize("text", LET_PASS)
@pytest.mark.slow
def test_what_common_mpis_let_pass_is_a_warning_and_fails_under_stress(script, text):
    main = mpi4py_program(script(text))
    for device in pdev.ParallelDevice(2), Simulator(2):
        with device, pytest.warns(RuntimeWarning, match=LET_PASS[text]) as warned:
            main(device)
        assert re.search(r"solver.py:\d", str(warned[0].message))
    assert kinds("solver.py", runs=1) == ["mismatch"]


def test_a_synchronous_send_to_a_rank_that_has_ended_is_no_leftover(run):
    with pytest.raises(pdev.DeadlockError, match="CPU:0 has returned"):
        run("if rank: comm.ssend(1, 0)")


@pytest.mark.parametrize(
    "touch",
    [
        "sent[0] = 5",
        "room[0] = 0",
        "requests[1:] += [comm.Isend(room, rank, 1)]; comm.Recv(+room, rank, 1)",
    ],
)
def test_stress_reports_a_buffer_that_is_touched_while_its_request_is_open(script, touch):
    name = script(
        f"""
        sent, room = np.ones(2), np.zeros(3)
        requests = [comm.Isend(sent, 1 - rank), comm.Irecv(room, 1 - rank)]
        {touch}
        for request in requests[::-1]: request.Wait()
        """
    )
    [failure] = explore(mpi4py_program(name), devices=2, runs=2, sends="buffered").failures
    assert failure.kind == "shared_write"
    assert "started at solver.py:3" in str(failure.error)


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("sys.exit(3 * rank)", 3, "CPU:1 exited with status 3 at solver.py:2"),
        ("sys.exit('no input')", 1, "CPU:0-1 exited with status 1 at solver.py:2.*: no input"),
        ("os._exit(4) if rank else comm.barrier()", 4, "CPU:1 exited with status 4"),
        (f"comm.Abort(5) if rank else {FOR_EVER}", 5, r"CPU:1 called Abort\(5\) at solver.py:2"),
        ("comm.Abort()", 1, "called Abort"),
        ("sys.excepthook = lambda *_: comm.Abort(6)\n1 / 0", 6, "called Abort"),
    ],
)
@pytest.mark.slow
def test_an_exit_status_is_passed_on(run, text, status, words):
    with pytest.raises(SystemExit, match=words) as raised:
        run(text)
    assert raised.value.code == status


@pytest.mark.parametrize("large", [1, 2])
def test_a_synchronous_send_does_not_end_on_a_receive_that_another_takes(script, large):
    name = script(
        f"""
        data = bytes(10**6 if rank == {large} else 1)
        comm.Ssend(data, 0) if rank else comm.Recv(bytearray(10**6))
        comm.barrier()
        """
    )
    network = Cluster(latency="1 us", bandwidth="1 MB/s")
    with Simulator(3, cluster=network) as device, pytest.raises(pdev.DeadlockError, match="Ssend"):
        mpi4py_program(name)(device)


def test_detaching_the_buffer_may_wait_for_its_messages(script):
    text = "MPI.Attach_buffer(bytearray(999)); comm.bsend(1, 1 - rank); {}; {}"
    assert kinds(script(text.format("MPI.Detach_buffer()", "comm.recv()")), runs=2) == ["buffering"]
    assert kinds(script(text.format("comm.recv()", "MPI.Detach_buffer()")), runs=2) == []


def test_a_read_before_the_wait_shows_in_the_output(script):
    name = script("x = np.ones(1); r = comm.Iallreduce(+x, x); print(x); r.Wait()")
    report = explore(mpi4py_program(name, compare_output=True), devices=2, exhaustive=True)
    assert [failure.kind for failure in report.failures] == ["nondeterminism"]
    assert "read that comes before the wait" in report.warnings[0]


def test_a_proof_says_what_it_assumes_of_mpi(script):
    report = explore(mpi4py_program(script("comm.gather(1)")), devices=2, exhaustive=True)
    assert "no rank leaves a collective" in str(report) and "a probe has just seen" in str(report)


def test_a_search_shows_the_last_words_of_a_rank_that_exits(script):
    name = script("print('no such option', file=sys.stderr); sys.exit(2)")
    assert "\n  no such option" in str(explore(mpi4py_program(name), devices=1, runs=1))


def test_a_child_does_not_hide_its_ranks_exit(run):
    with pytest.raises(SystemExit, match="status 3"):
        run(
            """
            import subprocess
            if rank:
                child = subprocess.Popen(["sleep", "100"])
                sys.exit(3)
            comm.recv()
            """
        )


def test_the_end_of_a_fork_server_ends_its_ranks(run, tmp_path):
    with pytest.raises(pdev.UnavailableError, match="server that starts rank 0 has ended"):
        run(f"open('pid', 'w').write(str(os.getpid())); os.kill(os.getppid(), 9); {FOR_EVER}", 1)
    assert_gone([([int((tmp_path / "pid").read_text())], [])])


def test_a_rank_that_waits_loses_no_output(run, capfd):
    with pytest.raises(KeyError):
        run(
            """
            if rank == 0:
                print("unfinished", end="")
                comm.sendrecv(1, 1)
            {}[comm.recv()]
            """
        )
    assert capfd.readouterr().out == "unfinished"


def test_an_exit_lets_the_others_finish_and_explains_their_deadlock(run, capsys):
    with pytest.raises(SystemExit) as raised:
        run("if rank: sys.exit(2)\nprint('still here')\ncomm.barrier()")
    assert isinstance(raised.value.__cause__, pdev.DeadlockError)
    assert capsys.readouterr().out == "still here\n"


def test_a_crash_shows_its_line_and_ends_the_others(run):
    with pytest.raises(pdev.UnavailableError, match="CPU:1 was ended by signal 11") as raised:
        run(
            f"""
            import ctypes, resource
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0) if rank else {FOR_EVER}
            """
        )
    assert lines_of(raised.value) == [(4, "<module>")]


def test_a_rank_that_is_killed_while_it_waits_is_noticed(run):
    with pytest.raises(pdev.UnavailableError, match="CPU:0 was ended by signal 9"):
        run(
            f"""
            if rank == 0:
                comm.sendrecv(os.getpid(), 1)
            os.kill(comm.recv(), 9)
            {FOR_EVER}
            """
        )


def test_a_rank_that_has_raised_still_writes_its_files(run, tmp_path):
    with pytest.raises(KeyError):
        run("log = open('log', 'w')\nlog.write('kept')\n{}[0]", devices=1)
    assert (tmp_path / "log").read_text() == "kept"


def test_a_call_during_another_threads_fails_the_run_even_if_it_is_caught(run):
    with pytest.raises(NotImplementedError, match="THREAD_MULTIPLE") as raised:
        run(
            """
            import contextlib, threading
            def interrupt():
                open("fifo").read()
                with contextlib.suppress(NotImplementedError):
                    comm.send(1, 1)
                open("fifo", "w").close()
            if rank == 0:
                os.mkfifo("fifo")
                threading.Thread(target=interrupt).start()
                comm.sendrecv(1, 1)
            else:
                comm.recv()
                open("fifo", "w").close()
                open("fifo").read()
                comm.send(1, 0)
            """
        )
    assert lines_of(raised.value) == [(6, "interrupt")]


def test_a_deadlock_says_that_another_thread_might_have_ended_it(run):
    with pytest.raises(pdev.DeadlockError, match="CPU:0 has other threads"):
        run("import threading\nthreading.Timer(100, comm.send, (1, 0)).start()\ncomm.recv()", 1)


def test_a_hang_under_stress_shows_where_the_rank_is(script):
    main = mpi4py_program(script("def spin():\n    while size == 1: pass\nspin()"))
    with pdev.ParallelDevice(2) as device:
        main(device)  # so that the limit is not spent on starting its servers
    [failure] = explore(main, devices=1, runs=1, max_seconds=1).failures
    assert failure.kind == "hang"
    assert re.search(r'solver.py", line \d, in spin', str(failure))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("missing.py",), "no file or module 'missing.py'"),
        (("no.such.module",), "no file or module"),
        (("mpi4py", ["solver.py"]), "Give the script itself"),
        ((print,), "script must be a path"),
        (("pytest", "-q"), "args a list of strings"),
        (("pytest", [1]), "args a list of strings"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, words):
    with pytest.raises(pdev.InvalidArgumentError, match=words):
        mpi4py_program(*arguments)
