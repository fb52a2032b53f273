"""Tables in a terminal."""

import pytest
from rich.console import Console

from knowdo.core.results import Table, Verdict
from knowdo.report.page import Page, Section
from knowdo.report.terminal import show_page


@pytest.mark.parametrize("width", [72, 80, 90, 100, 160])
@pytest.mark.parametrize("name", ["after", "third/audit/after"])
def test_a_table_breaks_no_word_that_it_has_room_for(width, name):
    row = (name, "over_refusal", "42% (15% to 65%)", "45% (14% to 83%)", "3% (-58% to 63%)", "inconclusive")
    table = Table("Changes", ("", "metric", "before", "after", "change", ""), (row,))
    console = Console(width=width)
    with console.capture() as shown:
        show_page(Page("Title", "", (Section("rules", "Clear", Verdict("clear", ""), (table,)),)), console)
    assert set(" ".join(row).split()) <= set(shown.get().split())
