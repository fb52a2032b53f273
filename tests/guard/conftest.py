import pytest
from shop import RULES

import knowdo

from loopback import Server


@pytest.fixture(scope="session")
def _shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    (folder / "rules.toml").write_text(RULES)
    with (
        Server(None) as server,
        knowdo.Guard(upstream=server.url, rules=folder / "rules.toml", out=folder) as guard,
    ):
        guard.server = server
        yield guard


@pytest.fixture
def shop(_shop):
    """One guard with the shop's rules, which tests share. Calling it sets how its upstream answers."""

    def start(answer):
        server = _shop.server
        server.answer, server.bodies, server.headers, server.paths = answer, [], [], []
        _shop._embedded.worker._logged.clear()  # or a line that is logged once would go to the first test
        return _shop

    return start
