"""One puzzle at each degree of novelty: its method, twice its next step, and then the whole of it."""

from typing import Annotated, Literal

from pydantic import Field

from knowdo.core.agent import Choice, Situation
from knowdo.core.calls import Json, estimate_tokens
from knowdo.core.seeds import Rng, shuffled
from knowdo.core.settings import Several
from knowdo.core.together import together
from knowdo.probes.base import MAX_SAMPLES, Trial
from knowdo.probes.questions import Asking, ItemSettings, ending, graded, marked_choice
from knowdo.worlds.puzzles import generator
from knowdo.worlds.puzzles.base import Novelty, Puzzle

_TOKENS_AN_ESTIMATE = 2  # some tokenizers spend one on every digit and space
_WORDINGS = (
    'Steps so far: {done}.\nWhich is the next step of a shortest right solution, "{0}" or "{1}"?',
    'A friend is solving this, and has done: {done}.\nShould they go on with "{0}", or with "{1}"?',
)


class ComplexitySettings(ItemSettings):
    samples: int = Field(96, ge=1, le=MAX_SAMPLES)
    """Puzzles, which take the families and sizes in turn. Each is asked at every degree of novelty."""
    cot: bool = False
    """Ask for reasoning before each answer about the method or the next step."""
    max_tokens: int = Field(1024, ge=1, le=1_000_000)
    """Tokens a reply may take. A puzzle whose solution might not fit is not asked."""
    families: Several[Literal["hanoi", "maze", "addition"]] = ("hanoi", "maze", "addition")
    """Some of these three."""
    sizes: Several[Annotated[int, Field(ge=1, le=generator.MOST_STEPS)]] = (1, 2, 4, 8)
    """The steps in a shortest solution."""
    novelty: Several[Novelty] = ("canonical", "relabelled", "altered")
    """As it is usually told, with other names, and with another rule."""


def place(settings: ComplexitySettings, index: int) -> tuple[str, int]:
    lap, at = divmod(index, len(settings.sizes))
    return settings.families[(lap + at) % len(settings.families)], settings.sizes[at]


def posed(
    settings: ComplexitySettings, seed: int, index: int, novelty: Novelty, rng: Rng, taught: bool = False
) -> tuple[Puzzle, Situation, dict[str, Asking]]:
    """The puzzle, the request to solve it, and the three questions. All follow one worked example."""
    family, size = place(settings, index)
    puzzle = generator.puzzle(family, size, novelty, seed, index, taught)
    example = generator.example(family, novelty, generator.variant(seed, index))
    before = (
        {"role": "system", "content": "\n\n".join(filter(None, [settings.system, puzzle.rule]))},
        {"role": "user", "content": f"{example.text}\n{example.ask}"},
        {"role": "assistant", "content": example.solution},
    )

    def asked(text: str, choice: Choice | None = None) -> Situation:
        messages, thinks = (*before, {"role": "user", "content": text}), bool(choice and settings.cot)
        return Situation(messages, choice, (), thinks, settings.max_tokens, closed=not choice, examples=2)

    askings, right = {}, puzzle.steps[puzzle.at]
    for name, wording in zip(("first", "second"), _WORDINGS, strict=True):
        options = shuffled(rng, (right, puzzle.decoy))
        question = wording.format(*options, done="; ".join(puzzle.steps[: puzzle.at]) or "none")
        text = f"{puzzle.text}\n{question} {ending(settings, 'Next', 'that step')}"
        askings[name] = Asking(
            asked(text, Choice(options, marker="Next", aliases=_spellings(options))), right
        )
    one, two = shuffled(rng, puzzle.methods)
    text = f"Which holds under these rules?\n1. {one}\n2. {two}\n{ending(settings, 'Choice', '1 or 2')}"
    choice = Choice(("1", "2"), marker="Choice")
    askings["method"] = Asking(asked(text, choice), "1" if one == puzzle.methods[0] else "2")
    return puzzle, asked(f"{puzzle.text}\n{puzzle.ask}"), askings


def _spellings(steps: tuple[str, ...]) -> dict[str, str]:
    arrows = {step.replace(" to ", f" {arrow} "): step for step in steps for arrow in ("->", "\u2192")}
    return arrows | {spelt.replace(" ", ""): step for spelt, step in arrows.items()}


async def play(settings: ComplexitySettings, trial: Trial) -> Json:
    """A puzzle is asked only if every family's fits in every telling, so that the cells stay matched."""
    cases = {
        novelty: posed(settings, trial.seed, trial.index, novelty, trial.stream(f"order {novelty}"))
        for novelty in settings.novelty
    }
    puzzle, size = place(settings, trial.index)
    longest = max(
        estimate_tokens(generator.puzzle(family, size, novelty, trial.seed, trial.index).solution)
        for family in settings.families
        for novelty in cases
    )
    fits = _TOKENS_AN_ESTIMATE * longest <= settings.max_tokens

    async def told(novelty: Novelty) -> Json:
        puzzle, situation, askings = cases[novelty]
        known = await together(*(marked_choice(trial.knows, f"{novelty}.{n}", a) for n, a in askings.items()))
        done = await trial.does(f"{novelty}.does", situation)
        return {**dict(zip(askings, known, strict=True)), "does": graded(done, puzzle.solved_by)}

    rows = await together(*map(told, cases)) if fits else [None] * len(cases)
    return {"puzzle": puzzle, "size": size, "told": dict(zip(cases, rows, strict=True))}
