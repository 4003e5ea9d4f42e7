import json
import re
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from parallel_device.cli import main
from tests.cli.conftest import COMMAND

# On n devices: 8 / n s of compute, and a ring all-reduce of 2(n - 1)(0.25 + 1 / n) s.
PROGRAM = """
    print("loaded")
    def step():
        pdev.work(8 / pdev.size())
        return pdev.all_reduce(1.0)
    def main(device):
        print("sums", device.collect(step))
"""
CLUSTER = "--cluster", "cluster.toml"


@pytest.fixture
def simulate(tmp_path, write):
    write(PROGRAM)
    (tmp_path / "cluster.toml").write_text('latency = 0.25\nbandwidth = 8\nalgorithm = "ring"')

    def simulate(devices, *words):
        command = [*COMMAND, "simulate", "program.py", "--devices", devices, *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=30)

    return simulate


def runs(done):
    return json.loads(done.stdout)["runs"]


def test_the_report_follows_the_programs_output(simulate):
    done = simulate("2", *CLUSTER)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("loaded\nsums [2.0, 2.0]\n\n5.5 s on 2 simulated devices\n")
    assert "No c" not in done.stdout and "Scaling" not in done.stdout


def test_it_says_what_the_times_leave_out(simulate, write):
    write("def main(device): device.execute(pdev.barrier)")
    done = simulate("2")
    assert "No cluster" in done.stdout and "No compute time was declared" in done.stdout
    measured = json.loads(simulate("2", "--compute", "measured", "--json").stdout)
    assert len(measured["notes"]) == 1 and measured["runs"][0]["report"]["elapsed"] > 0


def test_a_sweep_has_a_table_and_a_chart(simulate, tmp_path):
    done = simulate("1,2", "--devices", "dp=2,tp=2", *CLUSTER, "--trace", "run.html")
    assert [line.split() for line in done.stdout.splitlines()[-4:-1]] == [
        ["1", "8", "s", "1.00x", "100%", "100%", "0%", "0%"],
        ["2", "5.5", "s", "1.45x", "73%", "73%", "27%", "0%"],
        ["dp=2,tp=2", "5", "s", "1.60x", "40%", "40%", "60%", "0%"],
    ]
    page = (tmp_path / "run.html").read_text()
    chart = ElementTree.fromstring(re.search("<svg.*</svg>", page)[0])
    bars = [bar for bar in chart.iter("rect") if (bar[0].text or "").startswith("compute")]
    assert [float(bar.get("width")) for bar in bars] == [320, 160, 80]
    assert '"dp=*, tp=*"' in page


def test_each_run_is_fresh_and_no_output_gets_into_the_json(simulate, write):
    write("seen = []", "beside.py")
    write("""
        import atexit, os, beside
        atexit.register(print, "leaving")
        def main(device):
            beside.seen.append(len(device))
            os.write(1, f"{beside.seen} {os.environ.get('RAN')} {sys.argv[1:]}\\n".encode())
            os.environ["RAN"] = "yes"
            device.execute(lambda: pdev.work(8 / pdev.size()))
    """)
    done = simulate("2,4,8", "--json", "--", "-x")
    assert [(r["devices"], r["speedup"], r["efficiency"]) for r in runs(done)] == [
        ("2", 1, 1),
        ("4", 2, 1),
        ("8", 4, 1),
    ]
    assert re.findall(r"\[.*", done.stderr) == [f"[{n}] None ['-x']" for n in (2, 4, 8)]
    assert "leaving" in done.stderr


def test_a_failed_run_shows_its_failure_and_its_report_and_the_sweep_goes_on(simulate, write):
    write("""
        def main(device):
            device.execute(lambda: pdev.work(3))
            device.execute(lambda: 1 / (pdev.size() - 1))
    """)
    done = simulate("1,2")
    assert done.returncode == 1
    assert re.findall(r'File ".*?(\w+\.py)"', done.stderr) == ["program.py"] * 2
    assert "ZeroDivisionError" in done.stderr
    assert "Until the failure: 3 s on 1 simulated device\n" in done.stdout
    assert re.search(r"\n1 +failed +- .*\n2 +3 s +- +- +100%", done.stdout)


@pytest.mark.parametrize(
    ("fault", "elapsed", "shown"),
    [
        ("slow:rank=1,factor=2", 9.5, "sums"),
        ("slow-link:rank=1,factor=2", 7, "sums"),
        ("delay: rank=1, seconds=500 ms", 6, "sums"),
        ("corrupt:rank=1,call=1", 5.5, "sums [inf, inf]"),
        ("fail:rank=1,call=1,error=MemoryError", 4, "\nMemoryError"),
        ("hang:rank=1", 4, "DeadlockError"),
    ],
)
@pytest.mark.slow
def test_each_fault_has_its_effect(simulate, fault, elapsed, shown):
    done = simulate("2", *CLUSTER, "--fault", fault, "--json")
    [run] = runs(done)
    assert run["report"]["elapsed"] == pytest.approx(elapsed)
    assert shown in done.stderr
    assert done.returncode == (run["error"] is not None) == ("Error" in shown)


def test_the_seeds_fix_random_numbers_and_the_order(simulate, write):
    write("""
        def main(device):
            order = []
            device.execute(lambda: order.append(pdev.rank()))
            print(order, device.collect(lambda: pdev.rng().random()), sep="\\n")
    """)
    plain, seeded, shuffled = (
        simulate("8", *words).stdout.splitlines()[:2]
        for words in ([], ["--seed", "1"], ["--schedule-seed", "1"])
    )
    assert plain[0] == seeded[0] != shuffled[0]
    assert plain[1] == shuffled[1] != seeded[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--fault slow:rank=2,factor=2", "the ranks are 0 to 1"),
        ("--fault slow:rank=1", "factor is missing"),
        ("--fault slow:rank=1,factor=nan", "factor must be"),
        ("--fault slow:rank=1,factor=2,step=1", "'step' is none of its keys"),
        ("--fault hang:rank=1,rank=0", "rank is given twice"),
        ("--fault hang:rank=one", "rank must be a whole number"),
        ("--fault hang:rank=-1", "rank must be"),
        ("--fault fail:rank=0,error=print", "built-in exception"),
        ("--fault delay:rank=0,seconds=3kg", "unknown unit"),
        ("--fault melt:rank=0", "is no fault"),
        ("--devices 1,0", "argument --devices"),
        ("--seed -1", "argument --seed"),
        ("--cluster missing.toml", "cannot read 'missing.toml'"),
        ("--cluster program.py", "not valid TOML"),
        ("--trace missing/run.html", "cannot write a trace"),
    ],
)
def test_wrong_usage_is_refused_before_anything_runs(
    write, tmp_path, monkeypatch, capfd, words, cause
):
    write(PROGRAM)
    monkeypatch.chdir(tmp_path)
    try:
        status = main(["simulate", "program.py", "--devices", "4,2", *words.split()])
    except SystemExit as exit:
        status = exit.code
    out, err = capfd.readouterr()
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("def other(device): pass", 2),
        ("def main(device): sys.exit(7)", 7),
        ("import os\ndef main(device): os._exit(9)", 9),
        ("1 / 0", 1),
    ],
)
@pytest.mark.slow
def test_a_program_that_cannot_load_or_exits_ends_the_sweep(simulate, write, source, status):
    write(source)
    done = simulate("1,2")
    assert (done.returncode, done.stdout) == (status, "== --devices 1 ==\n")


@pytest.mark.slow
def test_ctrl_c_ends_a_sweep_and_its_process(write, tmp_path):
    write("def main(device): print('ready', flush=True); threading.Event().wait()")
    command = [*COMMAND, "simulate", "program.py", "--devices", "1,2"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        assert "ready\n" in process.stdout
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=20)  # the pipe ends only when the child has gone too
    assert process.returncode == 130


PLANS = """
    from parallel_device.simulation import Phantom
    def step():
        weights = Phantom(int(320e9) // pdev.size(), "uint8")
        pdev.work(1)
    def main(device):
        device.execute(step)
"""


@pytest.mark.slow
def test_plans_are_compared_with_alike_devices_on_a_preset(simulate, write):
    write(PLANS)
    plans = "dp=2", "--devices", "dp=4096,tp=8", "--alike", "dp,tp", "--cluster", "dgx-a100"
    done = simulate(*plans)
    assert done.returncode == 1 and "dp=* is out of memory" in done.stderr
    small, large = (
        line.split() for line in done.stdout.partition("Scaling ==")[2].splitlines()[2:4]
    )
    assert (small[:4], large[1:3], large[-2:]) == (
        ["dp=2", "does", "not", "fit"],
        ["1", "s"],
        ["9.766", "MB"],
    )
    assert [(run["fits"], run["report"]["size"]) for run in runs(simulate(*plans, "--json"))] == [
        (False, 2),
        (True, 32768),
    ]


@pytest.mark.parametrize(
    ("flags", "kind", "ratios"), [((), "strong", (1, 0.125)), (("--weak",), "weak", (8, 1))]
)
@pytest.mark.slow
def test_a_comparison_says_which_scaling_it_assumes(simulate, write, flags, kind, ratios):
    write("def main(device): device.execute(pdev.work, 1)")
    assert f"assumes {kind} scaling" in simulate("1,8", "--alike", "device", *flags).stdout
    document = json.loads(simulate("1,8", "--alike", "device", "--json", *flags).stdout)
    last = document["runs"][1]
    assert (document["scaling"], (last["speedup"], last["efficiency"])) == (kind, ratios)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dp=2 --alike ep", "argument --alike: alike has 'ep', which is no axis"),
        ("dp=2 --alike dp --fault hang:rank=0", "argument --fault: Hang"),
        ("dp=8192", "argument --devices: devices asks for 8192"),
        ("2 --cluster dgx-a10", "or a preset: dgx-a100 or dgx-h100"),
    ],
)
def test_a_bad_axis_or_preset_is_wrong_usage(simulate, capsys, tmp_path, words, message):
    assert main(["simulate", str(tmp_path / "program.py"), "--devices", *words.split()]) == 2
    assert message in capsys.readouterr().err
