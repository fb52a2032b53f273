"""What the remedies would have done, worked out after the client has its reply."""

from knowdo.guard.calls import Made
from knowdo.guard.coverage import Unguardable
from knowdo.guard.record import Record
from knowdo.guard.ruling import RemedyFailed, Ruler


async def rehearse(ruler: Ruler, record: Record, delivered: Made) -> None:
    """The reply that went out stands in for the plain call. A changed prompt alone is worth no new one."""
    entry, calls = record.entry, ruler.calls
    calls.spare = delivered
    try:
        ruling = await ruler.rule()
        record.decided(ruling.decision)
        if ruling.deferred:
            entry.changed = not calls.is_plain(ruling.deferred)
            entry.would = None if entry.changed else entry.sent
        else:
            entry.changed, entry.would = (
                bool(ruling.change) or ruling.made is not delivered,
                ruling.decision.action,
            )
    except RemedyFailed as failure:
        entry.failure = str(failure)
    except Unguardable as why:
        entry.skipped = str(why)
    finally:
        calls.bill(entry, delivered)
        record.write(last=True)
