"""Opening what a guard calls: its upstream or local model, and the remedies' second models."""

from collections.abc import Mapping

from knowdo.core.errors import KnowdoError
from knowdo.core.model import Model, ModelOutput, Request
from knowdo.guard.exchange import Upstream
from knowdo.guard.setup import Setup
from knowdo.guard.upstream import HttpUpstream
from knowdo.models.http import HttpModel
from knowdo.models.python.function import Function
from knowdo.models.registry import subject
from knowdo.models.settings import HttpSettings
from knowdo.runs.model_pool import ModelSpec


def open_upstream(setup: Setup, function: Function | None, lends_key: bool) -> Upstream:
    agent = setup.agent
    if agent.base_url and isinstance(agent.settings, HttpSettings):
        kind, timeout = agent.model.partition(":")[0], setup.settings.upstream_timeout
        return HttpUpstream(kind, agent.base_url, agent.settings, timeout, lends_key, setup.whole_host)
    from knowdo.guard.local_upstream import LocalUpstream

    return LocalUpstream(agent.model, subject(function or agent.model, agent.settings, None), agent.settings)


class SecondModels:
    def __init__(self, named: Mapping[str, ModelSpec]) -> None:
        self._open = {remedy: _opened(one) for remedy, one in named.items()}

    def __contains__(self, remedy: str) -> bool:
        return remedy in self._open

    async def ask(self, remedy: str, request: Request) -> ModelOutput:
        model = self._open[remedy]
        try:
            return await (model.attempt if isinstance(model, HttpModel) else model.generate)(request)
        except KnowdoError as error:
            return ModelOutput(finish="error", detail=str(error))

    async def close(self) -> None:
        while self._open:
            await self._open.popitem()[1].close()


def _opened(named: ModelSpec) -> Model:
    settings = named.settings
    if isinstance(settings, HttpSettings) and "retries" not in settings.model_fields_set:
        settings = settings.model_copy(update={"retries": 0})  # a client is waiting
    opener = subject(named.model, settings, named.base_url).open
    assert opener, "a classical policy is refused as a second model"
    return opener()
