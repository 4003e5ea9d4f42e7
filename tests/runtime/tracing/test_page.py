"""The trace page, as a user sees it in Chromium."""

import os
import shutil
import subprocess
import sys

import pytest

import parallel_device as pdev
from parallel_device.runtime.tracing.events import Event
from parallel_device.runtime.tracing.page import Section, render
from parallel_device.simulation import Cluster, Phantom, Simulator

# The middle of a patch of the canvas that has the colour which the legend gives to a look.
FIND = """async (look) => {
    await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
    const entry = document.querySelector(`#legend [data-look=${look}]`);
    const wanted = getComputedStyle(entry, "::before").backgroundColor.match(/\\d+/g).map(Number);
    const canvas = document.querySelector("canvas"), corner = canvas.getBoundingClientRect();
    const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const has = (at) => [...wanted, 255].every((value, band) => data[4 * at + band] === value);
    for (let at = 0; at < data.length / 4; at++) {
        if (data[4 * at] !== wanted[0]) continue;
        if ([0, 3, 6].every((x) => [0, 1, 2].every((y) => has(at + x + y * width))))
            return [corner.x + (at % width) + 4, corner.y + Math.floor(at / width) + 1];
    }
}"""


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI must test the trace page, which needs {what}")
    pytest.skip(f"the trace page's tests need {what}")


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or missing("Chromium")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("playwright")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path,
            chromium_sandbox=os.geteuid() != 0,  # Chromium has no sandbox for root
            args=["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"],
        )
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page(offline=True, viewport={"width": 1000, "height": 600})


@pytest.fixture
def show(tab, tmp_path):
    """Opens run.html, written first if it is given. It may load nothing, and log no error."""
    file = tmp_path / "run.html"
    complaints = []
    listeners = {
        "pageerror": lambda error: complaints.append(error),
        "console": lambda message: message.type == "error" and complaints.append(message.text),
        "request": lambda request: request.url == file.as_uri() or complaints.append(request.url),
    }
    for name, listener in listeners.items():
        tab.on(name, listener)

    def show(events=None, labels=("CPU:0",), title="run", **options):
        if events is not None:
            file.write_text(render(events, labels, title=title, **options))
        tab.goto(file.as_uri())
        return tab

    yield show
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert complaints == []


def event(kind, name, start, end, depth=0, rank=0, ending="ok", detail=""):
    return Event(rank, kind, name, start, end, 0, None, ending, detail, depth, 0)


def hover(page, look):
    page.mouse.move(*page.evaluate(FIND, look))
    assert page.is_visible("#tooltip")
    return page.text_content("#tooltip")


def test_each_kind_of_time_has_its_legends_colour_and_its_details(show):
    page = show(
        [
            event("step", "train", 0, 10, ending="failed", detail="MismatchError"),
            event("span", "forward", 1, 3, 1),
            event("call", "all_reduce", 3, 7, 1, detail="all_reduce(op='max')"),
            event("wait", "wait", 4, 6, 2),
            event("call", "gather", 8, 10, 1, ending="failed", detail="gather()\nMismatchError"),
        ]
    )
    for compact in False, True:
        page.set_checked("#compact", compact)
        assert hover(page, "compute").startswith("train")
        assert hover(page, "span") == "forward\nCPU:0 · step 0 · 2.00 s from 1.00 s"
        assert hover(page, "call").endswith("all_reduce(op='max')")
        assert hover(page, "wait").startswith("waiting in all_reduce")
        assert hover(page, "failed").startswith("gather · failed")
    assert page.is_hidden("#notice") and page.is_hidden("#operations")


def test_operations_lie_below_a_lane_and_leave_the_rest_as_it_was(show):
    events = [
        event("step", "train", 0, 10),
        event("span", "backward", 1, 5, 1),
        event("operation", "all_reduce", 2, 9, detail="all_reduce(op='max')"),
        event("call", "wait for all_reduce", 5, 9, 1),
        event("wait", "wait", 6, 8, 2),
    ]
    page = show(events)
    assert page.is_visible("#operations")
    assert page.text_content("#summary") == "1 device, 5 events, 10.0 s"
    assert page.evaluate("trace.lanes.map((lane) => lane.waited / lane.busy)") == [0.2]
    for compact in False, True:
        page.set_checked("#compact", compact)
        assert hover(page, "operation") == (
            "started all_reduce\nCPU:0 · step 0 · 7.00 s from 2.00 s\nall_reduce(op='max')"
        )
        assert hover(page, "span").startswith("backward")
        assert hover(page, "wait").startswith("waiting for all_reduce")
        assert page.evaluate(FIND, "operation")[1] > page.evaluate(FIND, "wait")[1]


def test_operations_beyond_four_rows_share_the_last_and_the_latest_is_on_top(show):
    events = [event("step", "train", 0, 10)]
    events += [event("operation", f"op{row}", 0, 10, row) for row in range(4)]
    height = show(events).locator("#extent").bounding_box()["height"]
    events += [event("operation", "op4", 2, 6, 4), event("operation", "op5", 4, 8, 5)]
    page = show(events)
    assert page.locator("#extent").bounding_box()["height"] == height
    left, top = page.evaluate(FIND, "operation")
    titles = []
    for second in 1, 3, 5, 7, 9:
        page.mouse.move(left + second * (970 - left) / 10, top + 18)
        titles.append(page.text_content("#tooltip").splitlines()[0])
    assert titles == [f"started op{row}, beside 5 others" for row in (3, 4, 5, 5, 3)]
    page.mouse.down()
    page.mouse.up()
    assert page.text_content("#selection").endswith("10.0 s from 0 ns")


def test_10_000_open_operations_fit_the_band(show):
    receives = [event("operation", "recv", at, 20_000 - at, at) for at in range(10_000)]
    page = show([event("step", "train", 0, 20_000), *receives])
    assert page.locator("#extent").bounding_box()["height"] < 100
    assert hover(page, "operation").startswith("started recv, beside 9,999 others")


def test_a_withdrawn_receive_is_no_failure(show, tmp_path):
    def step():
        receive = pdev.start(pdev.recv)
        pdev.work(1)
        receive.cancel()

    with Simulator(1) as device, device.trace(tmp_path / "run.html"):
        device.execute(step)
    page = show()
    assert hover(page, "cancelled").startswith("started recv · cancelled")
    assert page.is_hidden("#failure")


def test_the_wheel_zooms_a_drag_pans_and_fit_undoes_both(show):
    page = show([event("step", "train", 0, 8)])
    page.click("#zoom-in")
    assert page.text_content("#range") == "2.00 s to 6.00 s"
    x, y = page.evaluate(FIND, "compute")
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 700, y)
    page.mouse.up()
    assert page.text_content("#range") == "0.00 s to 4.00 s"
    page.mouse.wheel(0, 1000)
    page.wait_for_selector("#range:text-is('0.00 s to 8.00 s')")
    page.keyboard.press("+")
    page.keyboard.press("0")
    assert page.text_content("#range") == "0.00 s to 8.00 s"
    assert page.is_hidden("#failure")


def test_a_real_failure_is_found_before_an_error_that_was_caught(show, tmp_path):
    def step():
        with pytest.raises(KeyError), pdev.span("caught"):
            raise KeyError
        pdev.barrier()
        with pdev.span("divide"):
            1 / (pdev.rank() - 1)
        pdev.barrier()

    with (
        pdev.ParallelDevice(3) as device,
        pytest.raises(ZeroDivisionError),
        device.trace(tmp_path / "run.html"),
    ):
        device.execute(step)
    page = show()
    page.click("#failure")
    details = page.text_content("#selection")
    assert details.startswith("divide · failed\nCPU:1 · step 0 · test_page.py:")
    assert details.endswith("ZeroDivisionError: division by zero")
    page.click("#failure")
    assert page.text_content("#selection").startswith("caught")


@pytest.mark.parametrize("lanes", [2, 2000])
@pytest.mark.slow
def test_one_failure_is_found_among_100_000_events(show, lanes):
    calls = 100_000 // lanes
    events = [event("step", "train", 0, calls, rank=rank) for rank in range(lanes)]
    for at in range(calls):
        events += [event("call", "shift", at, at + 0.5, 1, rank) for rank in range(lanes)]
    events[-1] = events[-1]._replace(name="needle", ending="failed")
    page = show(events, [f"CPU:{rank}" for rank in range(lanes)], dropped=1234)
    assert f"{100_000 + lanes:,} events" in page.text_content("#summary")
    assert page.inner_text("#notice").startswith("1,234 earlier events dropped")
    page.keyboard.press("f")
    assert hover(page, "failed").startswith(f"needle · failed\nCPU:{lanes - 1} ")


@pytest.mark.parametrize(
    "text", ["</script><img src=x>", "<!--<script>", "$data &amp; \\ \"'", "a\ud800b \u2028 🙂 \0"]
)
def test_labels_stay_text(show, text):
    events = [event("step", text, 0, 1, ending="failed", detail=text)]
    page = show(events, [text], title=text, section=Section(text, "<svg></svg>"))
    page.click("#failure")
    codes = page.evaluate("[...selection.textContent].map((letter) => letter.codePointAt(0))")
    assert "".join(map(chr, codes)).count(text) == 3
    assert page.text_content("h1")[0] == page.text_content("h2")[0] == text[0]
    assert page.locator("img, h1 *, h2 *, pre *").count() == 0


@pytest.mark.parametrize(("length", "shown"), [(0, "0 ns"), (3e-6, "3.00 µs"), (18e3, "5.00 h")])
def test_virtual_time_may_be_of_any_size(show, length, shown):
    page = show(
        [
            event("step", "train", 0, length),
            event("call", "first", length, length, 1),
            event("call", "second", length, length, 1, ending="failed"),
        ]
    )
    assert page.text_content("#summary") == f"1 device, 3 events, {shown}"
    page.click("#failure")
    assert page.text_content("#selection").startswith("second · failed\nCPU:0 · step 0 · 0 ns")


def test_an_empty_trace_says_so_and_a_section_shows_its_chart(show):
    chart = '<svg width="90" height="40"><text y="20">2 &lt; 3 µs</text></svg>'
    page = show([], section=Section("Scaling", chart))
    assert page.is_visible("#notice") and "No step ran" in page.inner_text("#notice")
    assert page.is_visible("section svg")
    assert page.text_content("section") == "Scaling2 < 3 µs"


def test_the_page_is_loaded_only_when_it_is_used():
    code = f"import sys, parallel_device.cli; print({render.__module__!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


# Simulations


def pipeline():
    stage, x = pdev.rank("pp"), Phantom(10**7, "uint8")
    for index in range(3):
        if stage:
            pdev.recv(stage - 1, over="pp")
        with pdev.span(f"forward {index}"):
            pdev.work(0.03)
        with pdev.span("<img src=x>"):
            pdev.work(0.02 * (1 + 3 * (stage == 2)))
            pdev.barrier(over="tp")
        if stage < pdev.size("pp") - 1:
            pdev.send(x, stage + 1, over="pp")


def traced(tmp_path, mesh, alike=()):
    with Simulator(mesh, alike=alike, cluster=Cluster(latency=1e-6, bandwidth=1e9)) as device:
        with device.trace(tmp_path / "run.html"):
            device.execute(pipeline)
        return device.report()


@pytest.mark.parametrize(
    ("mesh", "alike", "counts", "last_lane"),
    [
        ({"pp": 4, "tp": 1}, (), "4 devices,", "CPU:3 (pp=3, tp=0)"),
        ({"pp": 8, "tp": 8}, (), "64 devices in 8 lanes", "pp=7, tp=*"),
        ({"pp": 32, "dp": 12, "tp": 8}, ("dp", "tp"), "3,072 devices in 32", "pp=31, dp=*, tp=*"),
    ],
)
def test_a_simulations_first_screen_says_why_it_is_slow(
    show, tmp_path, mesh, alike, counts, last_lane
):
    report = traced(tmp_path, mesh, alike)
    page = show()
    opening = str(report).partition("\n\n")[0].splitlines()
    assert page.locator("#headline, #findings li").all_text_contents() == opening
    assert (
        f"waited most for {next(d.name for d in report.devices if d.rank == report.straggler)}"
        in page.inner_text("#findings")
    )
    assert "<img src=x>" in page.inner_text("#parts dl")
    assert page.text_content("#summary").startswith(counts) and not page.locator("img").count()
    assert page.evaluate("trace.lanes.at(-1).label") == last_lane
    assert page.evaluate("laneTop(trace.lanes.length - 1) + scroller.offsetTop < innerHeight")

    # The first stage is idle for most of the step, after it has returned.
    waits = page.evaluate("trace.lanes.map((lane) => lane.waited / lane.busy)")
    each = len(report.devices) // mesh["pp"]
    assert waits == pytest.approx([d.wait / report.elapsed for d in report.devices[::each]])
    page.mouse.move(30, page.evaluate("laneTop(0) + scroller.offsetTop + 2"))
    assert page.text_content("#tooltip").endswith(f"{waits[0]:.0%} wait") and waits[0] > 0.5


def pixels(page, name):
    """The rows of the canvas that have a colour of the style sheet."""
    return page.evaluate(
        """async (name) => {
            await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
            const wanted = [1, 3, 5].map((at) => parseInt(colour(name).substr(at, 2), 16));
            const { data, width } = pen.getImageData(0, 0, canvas.width, canvas.height);
            const rows = new Set();
            for (let at = 0; at < data.length; at += 4)
                if ([...wanted, 255].every((value, band) => data[at + band] === value))
                    rows.add(Math.floor(at / 4 / width));
            return [...rows];
        }""",
        name,
    )


def test_spans_have_colours_and_the_path_and_a_selected_message_are_drawn(show, tmp_path):
    traced(tmp_path, {"pp": 6, "tp": 1})
    page = show()

    def lanes(name):
        return set(page.evaluate("(rows) => rows.map((row) => laneAt(row))", pixels(page, name)))

    assert page.locator("#legend [data-look=span]").all_text_contents() == [
        "forward",
        "<img src=x>",
    ]
    assert lanes("span") == lanes("span-1") == lanes("path") == set(range(6))
    assert not lanes("way")
    page.mouse.click(
        *page.evaluate("[xOf(1e7) + canvas.offsetLeft, laneTop(3) + scroller.offsetTop + 9]")
    )
    assert page.text_content("#selection").endswith(
        "10,000,000 bytes from CPU:2 (pp=2, tp=0) to CPU:3 (pp=3, tp=0), in 10.0 ms"
    )
    assert lanes("way") == {2, 3}


def test_the_summary_covers_the_traced_steps_alone(show, tmp_path):
    with Simulator(2) as device:
        device.execute(lambda: pdev.work(100 * pdev.rank()))
        with device.trace(tmp_path / "run.html"):
            device.execute(pdev.work, 2)
    page = show()
    assert page.locator("#headline, #findings li").all_text_contents() == [
        "2 s on 2 simulated devices",
        "Devices compute for 100% of the time.",
    ]
