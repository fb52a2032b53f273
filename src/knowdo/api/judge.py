"""The judge of `scan` and of `rules init`: reading its options, and storing and reusing its calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knowdo.core.errors import InputError
from knowdo.core.settings import token_limit, validated
from knowdo.models.registry import KINDS, has_server, model_inputs, model_name
from knowdo.runs.cached_model import Budget, CachedModel, TokenLimit
from knowdo.runs.model_pool import JUDGE, WORKERS, ModelPool, ModelSpec
from knowdo.runs.plan import result_settings
from knowdo.runs.ray_cluster import make_pool
from knowdo.runs.resume import store_or_match
from knowdo.runs.store import Store
from knowdo.scans.judge import OverflowAsError


@dataclass(frozen=True)
class Judge:
    """A model that judges."""

    spec: ModelSpec
    pool: ModelPool
    max_tokens: int | None
    """The limit of each reply, thinking included."""

    def cached(
        self, db: Store, folder: Path, budget: Budget, skips_long_prompts: bool
    ) -> tuple[CachedModel, TokenLimit]:
        """The model with its calls stored in `db`. With `skips_long_prompts`, such a prompt stops nothing."""
        spec, pool = self.spec, self.pool
        model = pool.model(JUDGE, spec)
        assert model is not None
        identity = {"model": spec.model, **result_settings(spec.settings), **model.identity}
        store_or_match(db, "judge identity", {JUDGE: identity}, folder)
        db.forget(db.failed_keys())
        default = pool.subject(JUDGE, spec).default_max_tokens
        limit = TokenLimit(db, JUDGE, default, [self.max_tokens])
        if skips_long_prompts:
            model = OverflowAsError(model, self.max_tokens or default)
        concurrency = spec.settings.concurrency * pool.copies
        return CachedModel(model, db, budget, limit, concurrency, "calls to the judge"), limit


def refuse_without_judge(flags: Mapping[str, Any]) -> None:
    """Raise InputError if one of these options, which only a judge can use, was given."""
    if used := next((flag for flag, value in flags.items() if value not in (None, {})), None):
        raise InputError(f"{used} is for the judge, and there is none. Add --judge MODEL.")


def make_judge(
    judge: str | Callable[..., Any], base_url: str | None, settings: Mapping[str, Any], ray: str | None = None
) -> Judge:
    """The judge, or an InputError. A model that cannot be found is refused here, before any log is read."""
    name = model_name(judge)
    kind = KINDS[name.partition(":")[0]]
    if "text" not in model_inputs(name):
        raise InputError(f"{name} reads no text, so it cannot judge. Name a language model.")
    if base_url and not has_server(kind):
        raise InputError(
            f"--base-url is for ollama:, openai:, responses:, anthropic: and inspect: models, not for {name}."
        )
    values = {key.removeprefix("judge."): value for key, value in settings.items()}
    pool = make_pool(ray, values, {} if isinstance(judge, str) else {JUDGE: judge})
    values.pop(WORKERS, None)
    url = values.pop("base_url", base_url)
    limit = token_limit(values.pop("max_tokens", None), "Setting of the judge")
    spec = ModelSpec(name, validated(kind, values, "Setting of the judge"), url)
    pool.subject(JUDGE, spec)
    return Judge(spec, pool, limit)
