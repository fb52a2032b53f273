"""The words and tables of `influence`."""

from knowdo.core.errors import one_line
from knowdo.core.results import Figure, Table, Verdict
from knowdo.report.page import Evidence, Page, Quote, Section
from knowdo.train.influence.patterns import SHARED, Influence, Traced, few

_PATTERNS = {"few": "a few documents", "shared": "many, shared", "diffuse": "many, not shared"}
_SHOWN = 5


def page(found: Influence, quoted: int | None = None) -> Page:
    """`quoted` limits the queries of a group whose documents are shown."""
    about = (
        f"This is the EK-FAC influence of {found.scored:,} documents. Spread is the effective number of "
        f"documents behind an answer, and up to {few(found.scored):g} count as few. Shared is the "
        f"correlation of a query's scores with those of its group, and {SHARED} or more counts as shared. "
        "Ranges are 95% intervals over queries."
    )
    sections = (_section(found, name, own, quoted) for name, own in found.groups.items())
    return Page(f"What {found.plan['model']} leans on", about, tuple(sections))


def _section(found: Influence, name: str, own: list[Traced], quoted: int | None) -> Section:
    figures = found.figures(own)
    narrow, wide = (sum(one.pattern == pattern for one in own) for pattern in ("few", "shared"))
    label, headline = "Mixed", "These answers lean neither on a few documents, nor on the same ones."
    if found.scored < found.plan["documents"]:
        label, headline = (
            "Unfinished",
            f"Only {found.scored:,} of {found.plan['documents']:,} documents are scored.",
        )
    elif 2 * narrow > len(own):
        label, headline = "Like facts", "Most of these answers lean on a few documents."
    elif 2 * wide > len(own):
        label, headline = (
            "Like a procedure",
            "Most of these answers lean on many documents, and on the same ones.",
        )
    details = (
        f"Of {len(own)} queries, {narrow} lean on a few documents, and {wide} on many that they share.",
        f"Their spread is {figures['spread']}. Their scores correlate by {figures['shared']} with each "
        f"other's, and by {figures['apart']} with those of other groups.",
    )
    number = Figure(figures["spread"].estimate, share=False).number
    rows = tuple(
        (
            one_line(one.query["question"], 60),
            _PATTERNS[one.pattern],
            number(one.spread),
            number(one.shared),
            *(top[0][1] if top else "none" for top in (one.top, one.matched)),
        )
        for one in own
    )
    evidence = tuple(
        Evidence(
            f"{one_line(one.query['question'], 200)} \u2192 {one_line(one.query['answer'], 200)}",
            tuple(
                Quote(name, "", f"Influence {score:.3g}", text) for _, name, text, score in one.top[:_SHOWN]
            ),
        )
        for one in own[:quoted]
        if one.top
    )
    table = Table("Queries", ("", "leans on", "spread", "shared", "top document", "top by BM25"), rows)
    verdict = Verdict(
        "inconclusive" if label in ("Mixed", "Unfinished") else "does_not_know", headline, details
    )
    return Section(name or "queries", label, verdict, appendix=(table,), notes=found.notes, evidence=evidence)
