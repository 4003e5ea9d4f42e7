"""What may depend on what. `lint-imports` checks the floors of the source."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_contract_suite_names_no_internal_module():
    internal = re.compile(
        r"(?:parallel_device|pdev)\.(?:host|rules|runtime|spmd)\b"
        r"|(?:device_thread|parallel_device\.\w+)\.[a-z]"
    )
    files = list((ROOT / "tests" / "contract").glob("*.py"))
    assert len(files) > 20
    assert [file.name for file in files if internal.search(file.read_text("utf-8"))] == []
