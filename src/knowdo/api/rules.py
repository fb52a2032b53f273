"""`knowdo rules check` and `knowdo rules init`: trying a rules file on logs, and drafting one from them."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from knowdo.analysis.drafting.drafter import Drafter
from knowdo.analysis.drafting.logs import LogReader, Spool, spooled
from knowdo.analysis.drafting.policy import Material, PolicyDrafts, draft_from_policy
from knowdo.analysis.drafting.trial import Trial
from knowdo.api.judge import Judge, make_judge, refuse_without_judge
from knowdo.api.results import INTERRUPTED, new_folder
from knowdo.core.agent import Context, Decision, ModelCall, Situation
from knowdo.core.concurrency import wait_for
from knowdo.core.errors import InputError, Stopped
from knowdo.core.model import Request
from knowdo.core.seeds import derive_seed, stream
from knowdo.core.types import Json
from knowdo.data import permissions
from knowdo.data.files import MAX_BYTES, expand_user, read_text
from knowdo.models.agents import ModelAgent
from knowdo.report import files
from knowdo.report import rules as rules_report
from knowdo.report.ownership import is_free
from knowdo.report.page import Page
from knowdo.report.terminal import progress_display
from knowdo.rules.file import read_rules
from knowdo.runs import store
from knowdo.runs.cached_model import THINKING_TOKEN_LIMIT, Budget
from knowdo.scans.choices.columns import validate_roles
from knowdo.scans.faults import GIVE_UP_AFTER
from knowdo.scans.metrics import make_masker, mask_json
from knowdo.traces.files import find_sources

Columns = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class JudgeArguments:
    """What the user asked of the judge of `rules init`. Each field is named after its flag."""

    judge: str | None = None
    policy: Path | None = None
    base_url: str | None = None
    set: Mapping[str, Any] = field(default_factory=dict)
    max_calls: int | None = None
    max_tokens_total: int | None = None
    calls: Path | None = None


@permissions.scope()
def run_check(path: Path, logs: Sequence[str], columns: Columns, progress: bool = False) -> tuple[Json, Page]:
    """Compile a rules file and try it on any logs. Errors that only logs can show are in the summary."""
    if columns and not logs:
        raise InputError("--column is for logs, and there are none. Name a log after the rules file.")
    file = read_rules(path, GIVE_UP_AFTER)
    with closing(file.rules):
        if not logs:
            return rules_report.compiled(file)
        with _reading(logs, columns, progress) as reader:
            return rules_report.checked(file, Trial(file.rules, reader), reader)


@permissions.scope()
def run_init(
    logs: Sequence[str], out: Path, columns: Columns, given: JudgeArguments, progress: bool = False
) -> tuple[Json, Page]:
    """Draft rules from logs into a new file. If the judge is stopped early, no file is written."""
    out = expand_user(out)
    _require_free(out)
    judge, policy = _make_reader(given), _read_policy(given.policy)
    with _reading(logs, columns, progress) as reader, spooled(reader) as spool:
        drafter = Drafter(spool)
        from_policy, folder = judge.draft(drafter.material(policy), spool) if judge else (None, None)
        drafted = drafter.drafted(from_policy)
    if not drafted.tried:
        raise InputError(rules_report.nothing_drafted(drafted, bool(judge)))
    _require_free(out)
    with files.replacing(out, "") as file:
        file.write(drafted.text())
    return rules_report.drafted(drafted, reader, out, folder)


@contextmanager
def _reading(logs: Sequence[str], columns: Columns, progress: bool) -> Iterator[LogReader]:
    if not all(logs):
        raise InputError("Name a log: a file, a folder, or - for standard input.")
    paths = [str(expand_user(log)) for log in logs]
    find_sources(paths, lambda _: None)  # notes any private log, so that what is written can be private too
    try:
        with progress_display(progress) as display:

            def show(done: int, total: int) -> None:
                if total:
                    display("reading", done, total)

            yield LogReader(paths, validate_roles(columns), show)
    except KeyboardInterrupt:
        raise Stopped(INTERRUPTED) from None


def _require_free(out: Path) -> None:
    if os.path.isdir(out):  # noqa: PTH112 - unlike Path.is_dir, it does not raise on a name that is too long
        raise InputError(f"{out} is a folder. Name a file with --out, such as {out / 'rules.toml'}.")
    if not is_free(out, lambda _: False):
        raise InputError(f"{out} exists, and a draft never replaces a file. Name a new one with --out.")


def _read_policy(path: Path | None) -> str | None:
    text = read_text(expand_user(path), MAX_BYTES).strip() if path else None
    if text == "":
        raise InputError(f"{path} is empty, so there is no policy to draft from.")
    return text


@dataclass(frozen=True)
class _PolicyReader:
    """The model that drafts from the policy. Its calls are stored, and count against a budget."""

    given: JudgeArguments
    judge: Judge

    def draft(self, material: Material, spool: Spool) -> tuple[PolicyDrafts, Path]:
        """The judge's drafts, and the folder that holds its calls."""
        folder = expand_user(self.given.calls) if self.given.calls else new_folder("init", "rules-")
        with store.writing(folder) as db:
            if db.get("plan"):
                raise InputError(f"{folder} holds an audit or a scan. Use another --calls.")
            try:
                return wait_for(self.judge.pool.closing(self._draft(material, spool, db, folder))), folder
            except (Stopped, KeyboardInterrupt) as stop:
                advice = f"Run the same command with --calls {shlex.quote(str(folder))} to resume."
                raise Stopped(f"{str(stop) or INTERRUPTED} No rules were written. {advice}") from None

    async def _draft(self, material: Material, spool: Spool, db: store.Store, folder: Path) -> PolicyDrafts:
        budget, mask = Budget(self.given.max_calls, self.given.max_tokens_total), make_masker()
        cached, limit = self.judge.cached(db, folder, budget, skips_long_prompts=False)
        limit.grow(THINKING_TOKEN_LIMIT)  # a file of rules is far longer than a verdict

        async def ask(name: str, situation: Situation) -> Decision:
            key = f"rules/0/{store.JUDGE_STEP}{name}/0"

            async def call(request: Request) -> ModelCall:
                sent = replace(request, messages=tuple(mask_json(request.messages, mask)))
                sent = sent.with_config(seed=derive_seed(0, key), max_tokens=self.judge.max_tokens)
                return ModelCall(key, await cached.call(key, sent))

            context: Context = Context(key, stream(0, key), {}, call, lambda _: context)
            return await ModelAgent().act(situation, context)

        return await draft_from_policy(material, spool, ask)


def _make_reader(given: JudgeArguments) -> _PolicyReader | None:
    if not given.judge:
        refuse_without_judge({f"--{name.replace('_', '-')}": value for name, value in vars(given).items()})
        return None
    if given.max_tokens_total is not None and given.max_tokens_total < 1:
        raise InputError("--max-tokens-total takes 1 or more.")
    return _PolicyReader(given, make_judge(given.judge, given.base_url, given.set))
