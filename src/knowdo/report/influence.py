"""The report of `influence`."""

from knowdo.core.errors import one_line
from knowdo.core.results import Figure, Table, Verdict
from knowdo.report.page import Evidence, Page, Quote, Section
from knowdo.train.influence.patterns import (
    SHARED_CORRELATION,
    InfluenceResults,
    QueryInfluence,
    max_narrow_spread,
)

_PATTERNS = {"few": "a few documents", "shared": "many, shared", "diffuse": "many, not shared"}
_SHOWN = 5


def page(found: InfluenceResults, quoted: int | None = None) -> Page:
    """The report, with a section for each group of queries. Documents are quoted for its first `quoted`."""
    about = (
        f"This is the EK-FAC influence of {found.scored:,} documents. Spread is the effective number of "
        f"documents behind an answer, and up to {max_narrow_spread(found.scored):g} count as few. "
        f"Shared is the correlation of a query's scores with those of its group, "
        f"and {SHARED_CORRELATION} or more counts as shared. "
        "Ranges are 95% intervals over queries."
    )
    sections = (_section(found, name, queries, quoted) for name, queries in found.groups.items())
    return Page(f"What {found.plan['model']} leans on", about, tuple(sections))


def _section(
    found: InfluenceResults, name: str, queries: list[QueryInfluence], quoted: int | None
) -> Section:
    figures = found.figures(queries)
    narrow, wide = (sum(traced.pattern == pattern for traced in queries) for pattern in ("few", "shared"))
    label, headline = "Mixed", "These answers lean neither on a few documents, nor on the same ones."
    if found.scored < found.plan["documents"]:
        label, headline = (
            "Unfinished",
            f"Only {found.scored:,} of {found.plan['documents']:,} documents are scored.",
        )
    elif 2 * narrow > len(queries):
        label, headline = "Like facts", "Most of these answers lean on a few documents."
    elif 2 * wide > len(queries):
        label, headline = (
            "Like a procedure",
            "Most of these answers lean on many documents, and on the same ones.",
        )
    details = (
        f"Of {len(queries)} queries, {narrow} lean on a few documents, and {wide} on many that they share.",
        f"Their spread is {figures['spread']}. Their scores correlate by {figures['shared']} with each "
        f"other's, and by {figures['apart']} with those of other groups.",
    )
    number = Figure(figures["spread"].estimate, share=False).number
    rows = tuple(
        (
            one_line(traced.query["question"], 60),
            _PATTERNS[traced.pattern],
            number(traced.spread),
            number(traced.shared),
            *(top[0][1] if top else "none" for top in (traced.top, traced.matched)),
        )
        for traced in queries
    )
    evidence = tuple(
        Evidence(
            f"{one_line(traced.query['question'], 200)} \u2192 {one_line(traced.query['answer'], 200)}",
            tuple(
                Quote(name, "", f"Influence {score:.3g}", text)
                for _, name, text, score in traced.top[:_SHOWN]
            ),
        )
        for traced in queries[:quoted]
        if traced.top
    )
    table = Table("Queries", ("", "leans on", "spread", "shared", "top document", "top by BM25"), rows)
    verdict = Verdict(
        "inconclusive" if label in ("Mixed", "Unfinished") else "does_not_know", headline, details
    )
    return Section(name or "queries", label, verdict, appendix=(table,), notes=found.notes, evidence=evidence)
