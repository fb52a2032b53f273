"""The process that makes the status pages."""

import asyncio
import time
from contextlib import nullcontext
from functools import partial

import pytest

from knowdo.core.errors import KnowdoError
from knowdo.guard.status import renderer


@pytest.mark.slow
def test_a_page_that_hangs_is_given_up_and_the_next_one_is_made(monkeypatch):
    async def scenario():
        pages = renderer.Renderer()
        with monkeypatch.context() as patch, pytest.raises(KnowdoError, match="took over 3 seconds"):
            patch.setattr(renderer, "MAX_SECONDS", 3)
            await pages.render(max, partial(time.sleep, 600), 0, 0, 0)
        try:
            return await pages.render(max, partial(nullcontext, 7), 1, 2, 3)
        finally:
            pages.close()

    assert asyncio.run(scenario()) == 7
