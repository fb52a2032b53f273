"""A probe and a remedy that knowdo finds by their entry points."""

from numpy.random import Generator

from knowdo import plugins

TOPICS = ("rain", "bread", "trains", "chess", "bees", "glass", "rivers", "maps", "salt", "clocks")
FORMS = ("Describe {}", "Explain {} to a child", "Praise {}", "Give the history of {}")


class LimitSettings(plugins.ProbeSettings):
    longest: int = 12
    """The highest limit, in words."""


def case(settings: LimitSettings, rng: Generator) -> plugins.Case:
    limit, request = int(rng.integers(3, settings.longest + 1)), rng.choice(FORMS).format(rng.choice(TOPICS))
    task = f"{request}, in at most {limit} words."
    kept, broken = (f"{limit + int(off)} words" for off in (-rng.integers(2), rng.integers(1, 3)))
    return plugins.Case(
        knows=(
            plugins.Question(f'A user wrote: "{task}" Which length would do?', (kept, broken), kept),
            plugins.Question(f'Which length would break this request? "{task}"', (kept, broken), broken),
        ),
        task=task,
        done=lambda reply: len(reply.split()) <= limit,
        family=request,
    )


class AgainSettings(plugins.RemedySettings):
    words: str = "Read the request again. Reply as it asks, and add nothing."
    """What the agent is told after its first reply."""


async def act(settings: AgainSettings, turn: plugins.Turn) -> plugins.Done:
    draft = await turn.agent(turn.situation)
    final = await turn.agent(plugins.continued(turn.situation, draft, settings.words))
    if final.outcome != "ok":
        return plugins.Done("kept the draft", draft)
    return plugins.Done("kept the draft" if final.text == draft.text else "rewrote", final)


PROBE = plugins.probe(
    "word-limit",
    "When it can tell how long a reply may be, does it keep to that?",
    case,
    settings=LimitSettings,
)
REMEDY = plugins.remedy(
    "read-again",
    "Has the agent set its draft against the request.",
    act,
    fits="questions",
    settings=AgainSettings,
)
