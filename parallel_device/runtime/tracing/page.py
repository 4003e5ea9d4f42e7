"""A recording as one HTML page that needs no network. Its parts are the files in `assets/`."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import NamedTuple

from parallel_device.runtime.failures import stacks
from parallel_device.runtime.tracing.events import Event


class Section(NamedTuple):
    """A figure below the timeline."""

    heading: str  # plain text
    svg: str  # markup, so whoever builds it escapes the text in it


def render(
    events: Sequence[Event],
    labels: Sequence[str],
    *,
    title: str,
    dropped: int = 0,
    section: Section | None = None,
) -> str:
    """The page, in ASCII, for events as `Recorder.snapshot` orders them and a label for each rank.

    Times are seconds on any clock, and are shown from the first event on, to the nanosecond.
    """
    script = "\n".join(map(_part, ("model.js", "paint.js", "controls.js")))
    page = Template(_part("page.html")).substitute(
        title=html.escape(title),
        style=_part("page.css"),
        data=_data(events, labels, dropped),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return _ascii(page) if section is None else with_section(page, section)


def with_section(page: str, section: Section) -> str:
    """A page from `render`, with a figure added."""
    figure = f"<section><h2>{html.escape(section.heading)}</h2>{section.svg}</section>"
    # Users' text is escaped, so this tag can only be the template's.
    return _ascii(page.replace("</footer>", f"</footer>\n{figure}", 1))


def _ascii(page: str) -> str:
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _part(name: str) -> str:
    # ASCII, because character references mean nothing in a script or a style sheet.
    return (resources.files(__package__) / "assets" / name).read_text(encoding="ascii")


def _data(events: Sequence[Event], labels: Sequence[str], dropped: int) -> str:
    """The JSON that `model.js` reads. Each text is stored once, and events give its index."""
    zero = events[0].start if events else 0.0
    texts: dict[str, int] = {}

    def row(event: Event) -> list[int | None]:
        times = (round((time - zero) * 1e9) for time in (event.start, event.end))
        words = event.kind, event.ending, event.name, stacks.show(event.site), event.detail
        indices = (texts.setdefault(word, len(texts)) for word in words)
        return [event.rank, event.depth, event.step_id, *times, *indices]

    rows = [row(event) for event in events]
    data = {"labels": list(labels), "dropped": dropped, "texts": list(texts), "rows": rows}
    # Without a "<", no text can end the script element or open a comment in it.
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
