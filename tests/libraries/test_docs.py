"""The examples in the docs that need other libraries."""

import pytest

from tests import test_docs

TEXTS = {page.name: page.read_text(encoding="utf-8") for page in test_docs.PAGES}


@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if test_docs.NEEDS in text])
def test_examples_print_what_the_page_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test_docs.check(TEXTS[name], has_libraries=True)
