"""A rank is a process like one that `mpiexec` starts, and its device keeps its time."""

import gc
import os

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.compat import mpi4py_program
from parallel_device.mpi import MpiDevice
from parallel_device.simulation import Cluster, Simulator
from parallel_device.stress import explore


def test_ranks_share_no_globals_seeds_or_environment(run, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setenv("GIVEN", "yes")
    lines = run(
        """
        import random
        os.environ["OWN"] = str(rank)
        comm.barrier()
        for own in os.getpid(), os.environ["OWN"], random.random(), np.random.rand(), hash("a"):
            print(own)
        assert os.environ["GIVEN"] == "yes" and "PYTHONHASHSEED" not in os.environ
        assert "parallel_device" not in sys.modules
        """
    )
    assert [first != second for first, second in zip(*lines, strict=True)] == [True] * 5


def test_a_script_and_a_module_start_as_python_starts_them(script, tmp_path):
    (tmp_path / "pack").mkdir()
    text = "print(__name__, __package__, __file__, sys.argv, sys.path[0], sep='\\n')"
    path = tmp_path / script(text, "pack/__main__.py")
    with pdev.ParallelDevice(1) as device:
        [file], [module] = (
            mpi4py_program(target, ["-x", "a b"], compare_output=True)(device).values()
            for target in ("pack/__main__.py", "pack")
        )
    assert file == [
        "__main__",
        "None",
        str(path),
        "['pack/__main__.py', '-x', 'a b']",
        str(path.parent),
    ]
    assert module == ["__main__", "pack", str(path), str([str(path), "-x", "a b"]), str(tmp_path)]


def test_threads_and_exit_handlers_finish_and_may_make_calls(run):
    lines = run(
        """
        import atexit, threading
        atexit.register(lambda: print(comm.allreduce(2)))
        def late():
            threading.main_thread().join()
            print(comm.allreduce(1))
        threading.Thread(target=late).start()
        """
    )
    assert lines == [["2", "4"]] * 2


def test_files_that_are_left_open_are_written_even_under_stress(script, tmp_path):
    main = mpi4py_program(script("file = open('out', 'w'); file.write('kept')"))
    explore(main, devices=1, runs=1).check()
    assert (tmp_path / "out").read_text() == "kept"


def test_starting_and_ending_by_hand(run):
    lines = run(
        """
        mpi4py.rc(initialize=False, finalize=False)
        from mpi4py import MPI
        print(MPI.Is_initialized(), MPI.Init_thread(MPI.THREAD_FUNNELED), MPI.Query_thread())
        if MPI.COMM_WORLD.rank:
            open("done", "w").write(str(sum(range(3_000_000))))
        else:
            MPI.Finalize()
            print(MPI.Is_finalized(), open("done").read())
        """,
        head="import mpi4py.rc",
    )
    assert lines == [["False 1 1", "True 4499998500000"], ["False 1 1"]]


def test_options_come_from_the_environment_too(run, monkeypatch):
    for name, value in (
        ("RC_INITIALIZE", "no"),
        ("RC_IRECV_BUFSZ", "lots"),
        ("PICKLE_PROTOCOL", "3"),
    ):
        monkeypatch.setenv(f"MPI4PY_{name}", value)
    lines = run(
        """
        with warnings.catch_warnings(record=True) as warned:
            from mpi4py import MPI
        print(MPI.Is_initialized(), MPI.pickle.PROTOCOL, warned[0].message)
        """,
        devices=1,
        head="import warnings",
    )
    assert lines == [["False 3 mpi4py.rc.irecv_bufsz: unexpected value 'lots'"]]


def test_a_ranks_children_get_no_channel(run):
    lines = run(
        """
        import multiprocessing, subprocess
        def try_a_call(_):
            try:
                comm.barrier()
            except NotImplementedError:
                return comm.rank
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(try_a_call, [0]))
        look = "import os; print(len(os.listdir('/dev/fd')))"
        subprocess.run([sys.executable, "-Sc", look], close_fds=False)
        """
    )
    assert lines == [["[0]", "4"], ["[1]", "4"]]


def test_output_comes_in_whole_lines_and_in_the_order_of_the_calls(run, capfdbinary):
    run(
        r"""
        for turn in range(3):
            os.write(1, b"%d" % rank * 50_000)
            comm.barrier()
        for turn in 1, 0:
            if rank == turn:
                print("!")
            comm.barrier()
        os.write(2, b"\xff unfinished")
        """
    )
    out, err = capfdbinary.readouterr()
    assert out == b"1" * 150_000 + b"!\n" + b"0" * 150_000 + b"!\n"
    assert err == b"\xff unfinished\n\xff unfinished"


@pytest.mark.filterwarnings("ignore")  # or one in the host would have the same effect
def test_a_reduction_of_objects_fails_where_the_script_can_catch_it(run):
    lines = run(
        """
        np.seterr(over="raise")
        for value in np.float64(1e308), np.ones(2 + rank):
            try:
                comm.allreduce(value)
            except Exception as error:
                print(type(error).__name__)
        """
    )
    assert lines == [["FloatingPointError", "ValueError"]] * 2


def test_large_data_arrives_whole(run):
    lines = run(
        """
        x = np.arange(3_000_000.0) + rank
        total, theirs = np.empty_like(x), np.empty_like(x)
        comm.Allreduce(x, total)
        comm.Sendrecv(x, 1 - rank, recvbuf=theirs)
        own = comm.allreduce(x)
        own += 0
        print((total == x + theirs).all(), (own == total).all(), (comm.bcast(x) == x - rank).all())
        """
    )
    assert lines == [["True True True"]] * 2


def test_an_array_that_only_has_dlpack_is_a_buffer(run):
    lines = run(
        """
        class Tensor:
            def __init__(self, array):
                self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
        x = np.arange(8, dtype="f").reshape(4, 2)
        comm.Allreduce(MPI.IN_PLACE, Tensor(x[2:]))
        try:
            comm.Bcast(Tensor(x[:, 0]))
        except BufferError:
            print(x.sum())
        """
    )
    assert lines == [["50.0"]] * 2


def test_a_script_that_does_not_use_mpi_runs_with_a_warning(run):
    with pytest.warns(RuntimeWarning, match="solver.py never imported mpi4py.MPI"):
        assert run("print(1)", head="") == [["1"], ["1"]]
    [warning] = explore(mpi4py_program("solver.py"), devices=2, runs=1).warnings
    assert "never imported" in warning


def test_runs_leave_no_descriptor_and_the_program_leaves_no_server(script):
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    main = mpi4py_program(script("print(os.getppid())"), compare_output=True)
    with pdev.ParallelDevice(1) as device:
        servers = {main(device)["output of rank 0"][0] for _ in range(2)}
    del main
    assert len(os.listdir("/dev/fd")) == before
    [server] = servers
    with pytest.raises(ProcessLookupError):
        os.kill(int(server), 0)


def test_the_device_is_ready_again_after_a_failure(script):
    main = mpi4py_program(script("assert comm.allreduce(1) == 2 and os.environ['STATE'] == 'good'"))
    with pdev.ParallelDevice(2) as device, pytest.MonkeyPatch.context() as patch:
        with pytest.raises(KeyError):
            main(device)
        patch.setenv("STATE", "good")
        assert main(device) is None


@pytest.mark.slow
def test_128_ranks_run(run):
    lines = run("print(comm.allreduce(rank), sum(comm.alltoall([rank] * size)))", devices=128)
    assert lines == [["8128 8128"]] * 128


def test_a_simulator_charges_each_ranks_own_cpu_time(script):
    main = mpi4py_program(
        script(
            """
            import time
            began, cpu = MPI.Wtime(), time.process_time()
            while time.process_time() < cpu + 0.2 * rank:
                pass
            comm.barrier()
            print(MPI.Wtime() - began)
            """
        ),
        compare_output=True,
    )
    with Simulator(2, compute="measured", watchdog=0.1) as device:
        assert all(float(line) > 0.19 for [line] in main(device).values())
        assert device.report().straggler == 1
    with Simulator(2) as device:
        assert all(0 < float(line) < 1e-5 for [line] in main(device).values())
        assert device.now == 0


def test_a_simulator_times_calls_as_ours_and_shows_mpi4pys_names(script):
    cluster = Cluster(latency="1 ms", bandwidth="1 MB/s")
    text = """
        began = MPI.Wtime()
        comm.Allreduce(MPI.IN_PLACE, np.ones(1000))
        comm.sendrecv(bytes(985), (rank + 1) % size)
        print(MPI.Wtime() - began)
        """

    def same():
        pdev.all_reduce(np.ones(1000))
        pdev.send(bytes(1003), (pdev.rank() + 1) % 4)
        pdev.recv()

    with Simulator(4, cluster=cluster) as device, Simulator(4, cluster=cluster) as native:
        lines = mpi4py_program(script(text), compare_output=True)(device)
        native.execute(same)
    assert device.now == pytest.approx(native.now) == float(lines["output of rank 0"][0])
    assert "Allreduce  solver.py:3" in str(device.report())


def test_nodes_come_from_the_cluster(script):
    text = "print(MPI.Get_processor_name(), comm.Split_type(MPI.COMM_TYPE_SHARED).allgather(rank))"
    cluster = Cluster(latency="1 us", bandwidth="1 GB/s", devices_per_node=2)
    with Simulator(3, cluster=cluster) as device:
        lines = mpi4py_program(script(text), compare_output=True)(device)
    assert list(lines.values()) == [["node0 [0, 1]"], ["node0 [0, 1]"], ["node1 [2]"]]


def test_loops_on_the_clock_and_on_polls_end_under_stress(script):
    name = script(
        """
        began = MPI.Wtime()
        while MPI.Wtime() < began + 0.5:
            pass
        request = comm.isend(1, 1 - rank)
        while not comm.Iprobe():
            __import__("time").sleep(100)
        comm.recv(), request.wait()
        """
    )
    explore(mpi4py_program(name), devices=2, runs=4).check()


@pytest.mark.parametrize("pause", ["pass", "time.sleep(100)"])
def test_a_simulated_loop_of_polls_does_not_last_as_long_as_its_wait(script, pause):
    name = script(
        f"""
        import time
        if rank:
            comm.send(1, 0)
        else:
            request = comm.irecv(source=1)
            while not request.test()[0]:
                {pause}
        """
    )
    with Simulator(
        2, cluster=Cluster(latency="1000 s", bandwidth=1e9), compute="measured"
    ) as device:
        mpi4py_program(name)(device)
    assert 1000 <= device.now < 1101


@pytest.mark.slow
def test_an_mpi_device_is_refused(script):
    with MpiDevice(1) as device, pytest.raises(pdev.InvalidArgumentError, match="use mpiexec"):
        mpi4py_program(script(""))(device)


def test_alike_devices_are_refused(script):
    with Simulator(4, alike="device") as device, pytest.raises(pdev.FailedPreconditionError):
        mpi4py_program(script(""))(device)
