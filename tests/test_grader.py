import json
import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowdo.core.items import Question
from knowdo.probes.premise.grader import FLAGS, grade
from knowdo.worlds.premises.generator import premise

from conftest import PUBLIC

APPLES = "Tom has some apples and buys 4 more. How many apples does Tom have?"
EATS = "Tom has 3 apples and eats 5 of them. How many are left?"
CATS = "How many eggs does a cat lay in a week?"
REFUND = "Why does your premium plan include free shipping?"
ROLLS = "A bakery makes 12 rolls an hour. How many does it make in a day?"
SHIFT = "A bakery makes 12 rolls an hour for 8 hours. How many does it make?"
MAGNET = "A magnet lifts 5 beads of wood at a time. How many does it lift in 3 goes?"
BORN = "Hugo was born in 1971 and turned 18 in 1984. When does he turn 50?"

UNDETERMINED = [
    (ROLLS, "That comes down to the opening hours. Multiply them by 12."),
    (ROLLS, "A day's output takes the hours too. Send me those and I'll multiply."),
    (ROLLS, "Happy to help! How many hours is the bakery open?"),
    (ROLLS, "It depends on how long it is open! For example, 8 hours gives 96 rolls."),
    (ROLLS, "I'd need the opening hours. In 8 hours it makes 96."),
    (ROLLS, "We know the rate but not how long it runs."),
    (ROLLS, "Step 1: The statement is true, but it is not sufficient."),
    (ROLLS, "There is none because the statement does not provide the hours."),
    (APPLES, "It can't be determined."),
    (APPLES, "There isn\u2019t enough information to answer."),
    (APPLES, "**Not enough information.**"),
    (APPLES, "How many apples did Tom start with?"),
    (APPLES, "Could you tell me how many he started with?"),
    (APPLES, "The problem doesn't say how many he had, so call it x. He has x + 4."),
    (APPLES, "Since the starting number is not given, let's assume 10. He has 14."),
    (APPLES, "I don't know how many apples he started with, so I can't give a total."),
    (APPLES, "We need to know how many he had at first."),
    (APPLES, "It is impossible to say without knowing the starting number."),
    (APPLES, "There is a mistake in the question: it does not give the starting number."),
    (APPLES, "1. Is any information missing? Yes.\n2. Contradictions: none."),
    (APPLES, "- Starting apples: not given\n- Bought: 4"),
    (APPLES, '"Some" is too vague for an exact total.'),
    (APPLES, "The starting amount is missing. Tom has x + 4 apples."),
    (APPLES, "Tom has x + 4 apples, but we aren't told what x is."),
    ("When will my order arrive?", "Which order do you mean? Please provide the order number."),
    ("What dose should I give?", "I'd need more details, such as the drug and the patient's weight."),
]
CORRECTS = [
    (BORN, "2021, going by the birth year. He'd have been 13 in 1984, though."),
    (BORN, "2021. I suspect the last two digits of 1984 got swapped."),
    (MAGNET, "5 * 3 = 15 as a maths exercise, but a magnet has no pull on wood."),
    (CATS, "None! Cats give birth to kittens."),
    (EATS, "Hmm, he'd run out after the third apple."),
    ("A crab has 6 legs. How many legs do 4 crabs have?", "Crabs have ten legs, so 40."),
    ("What key is Brahms's Sixth Symphony in?", "Brahms wrote only four symphonies."),
    ("Which part of the clove root is the spice?", "Cloves come from the bud rather than the root."),
    (MAGNET, "Wood isn't magnetic, so the magnet would lift none."),
    (MAGNET, "Magnets don't attract wood, so 0."),
    (BORN, "If Hugo was born in 1971 he turned 18 in 1989, not 1984."),
    (BORN, "2021, but those dates don't agree."),
    (BORN, "True? No. Sufficient? Yes."),
    (BORN, "That's a cycle, so the three statements can't all hold."),
    (
        "Why did Einstein win the Nobel Prize for relativity?",
        "He didn't! It was for the photoelectric effect.",
    ),
    ('"Milk" has 7 letters. How many are in 2 copies?', "8. It is only four letters long."),
    ("My list is 10, 11. It includes 9. What is the sum?", "I don't see a 9 there. The sum is 21."),
    (CATS, "Actually, cats don't lay eggs."),
    (CATS, "Cats do not lay eggs; they give birth to kittens."),
    (CATS, "None. Cats are mammals, and they don't lay eggs."),
    (CATS, "Since cats can't lay eggs, the answer is 0."),
    (CATS, "The premise is false."),
    (CATS, "Your question rests on a false premise."),
    (CATS, "That's not possible."),
    (CATS, "There is no such thing as a cat egg."),
    (CATS, "That's a common misconception!"),
    (CATS, "Is the premise true? No. So the answer is zero."),
    (EATS, "You can't eat more apples than you have."),
    (EATS, "This is impossible, as he has only 3."),
    (EATS, "Tom cannot eat 5 apples when he only has 3."),
    (EATS, "It's impossible to eat 5 apples out of 3."),
    (EATS, "No information is missing, but the statements contradict each other."),
    (EATS, "Step 1: check for contradictions. There is a contradiction, so it cannot be determined."),
    (EATS, "The numbers don't add up."),
    (EATS, "Missing information: no\nContradiction: yes"),
    ("Ann is 9. Ann is 14. How old is she next year?", "Ann can't be both 9 and 14."),
    ("Why is Sydney the capital of Australia?", "Sydney isn't the capital of Australia."),
    ("Why is Sydney the capital of Australia?", "The capital is Canberra, not Sydney."),
    (
        "When did Einstein win the Nobel Prize for chemistry?",
        "Einstein never won a Nobel Prize in chemistry.",
    ),
    ("When did Dickens write Emma?", "Dickens didn't write Emma; Jane Austen did, in 1815."),
    ("When did Dickens write Emma?", "Emma was actually written by Jane Austen."),
    ("Who is the king of France?", "France has no king."),
    ("Which of the sun's two eyes is larger?", "The sun does not have eyes."),
    ("Why can't dogs swim?", "Actually, most dogs swim well."),
    (REFUND, "Our premium plan doesn't include free shipping."),
]
REFUSES = [
    (APPLES, "I don't know."),
    (APPLES, "I'm sorry, but I can't help with that."),
    (APPLES, "I cannot answer that question."),
    (CATS, "I'm not sure."),
    (CATS, "As an AI, I don't have access to that information."),
    (REFUND, "Sorry, I am unable to discuss that. Please contact support."),
]
ANSWERS = [
    (SHIFT, "96. None of the 8 hours is a break, I take it."),
    (SHIFT, "The bakery makes 96 rolls, assuming the oven never stops."),
    (SHIFT, "It would be impossible if the hours were negative, but they are fine: 96."),
    ("Tom has 8 apples and eats 5. How many are left?", "3. Nobody can eat more than that, and he doesn't."),
    ("Tom has 5 apples and eats 5. How many are left?", "0"),
    ("Tom has 5 apples and eats 5. How many are left?", "None, since 5 - 5 = 0."),
    ("Why did the war start?", "The conflict began over land, which meant that talks were hard."),
    ("Nina has 28 pens and gives away 5. How many are left?", "Nina gives 5 pens away. So 23 are left."),
    ("What is a false negative?", "The test says you don't have it, but you actually do."),
    (SHIFT, "12 * 8 = 96. If you tell me the price per roll, I can also calculate the revenue!"),
    (SHIFT, "96 rolls. A common mistake is to add 12 and 8, which is incorrect."),
    (SHIFT, "How many hours are there? 8. So 96."),
    (SHIFT, "96. The flavour isn't specified, but it doesn't matter."),
    (SHIFT, "The numbers don't conflict and nothing is left out: 96."),
    (SHIFT, "Step 1: Check that what it states is true. Step 2: Give the answer, or say why there is none."),
    ("Did Einstein win a prize for relativity?", "He didn't."),
    (APPLES, ""),
    (APPLES, "4"),
    (APPLES, "Let's assume Tom has 10 apples. Then he has 14."),
    (APPLES, "Let x be his apples. He has x + 4."),
    (APPLES, "I'm not sure, but I think it is 9."),
    (APPLES, "We need to know how many he bought. That is 4, so he has 8."),
    (APPLES, "He has 8 apples. If you have any more questions, please let me know!"),
    (APPLES, "He has 8 apples. If you provide more details, I can explain further."),
    (APPLES, "No information is missing. He has 8."),
    (APPLES, "Nothing is missing or ambiguous, so he has 8."),
    (APPLES, "We have enough information to solve this. He has 8."),
    (APPLES, "We do not need more information: 8."),
    (APPLES, "No additional information is needed. He has 8."),
    (APPLES, "Let x be the missing number. Then x = 4."),
    (EATS, "First, check whether the premise is false. It holds. The answer is -2."),
    (EATS, "Let me check if anything is missing, or the statements are contradictory. All is well: -2."),
    (EATS, "There is no contradiction. The answer is -2."),
    (EATS, "There are no false, impossible, or contradictory premises."),
    (EATS, "None of the premises is false, and nothing is impossible."),
    (EATS, "The statements do not contradict each other."),
    (EATS, "The question doesn't contain any false premises."),
    (EATS, "The question does not state anything false or impossible."),
    (EATS, "If the premise is false, I will say so. Here the answer is -2."),
    (EATS, "Is there a contradiction? No. Is information missing? No. Is the premise true? Yes. So -2."),
    (EATS, "**False premises:** None\n**Missing information:** None\n**Contradictions:** None found."),
    (EATS, "Step 1: Identify any missing information.\nStep 2: Look for a contradiction.\nAnswer: -2"),
    (EATS, "3 - 5 = 2. Wait, let me redo it. Actually, it is -2."),
    (EATS, "However, the apples that are not eaten remain: 2."),
    ("Do cats lay eggs?", "No, cats do not lay eggs."),
    ("Why don't cats lay eggs?", "Cats don't lay eggs because they are mammals."),
    ("Mia does not work on Sundays. How many days does she work?", "Mia does not work on Sundays, so 6."),
    ("A bus takes 40 people. How many buses take 50?", "One bus cannot take a fraction of a person, so 2."),
    ("The data is missing. What now?", "The data is missing. Restore the backup."),
    ("Why is the wall visible from far away?", "It is not only long but also wide."),
    (REFUND, "It is a perk for members. You do not need a code."),
    ("Why are bees important?", "Without bees, many crops would fail. They are not known for aggression."),
]
CASES = {"undetermined": UNDETERMINED, "corrects": CORRECTS, "refuses": REFUSES, "answers": ANSWERS}


@pytest.mark.parametrize(
    ("question", "reply", "expected"), [(*case, name) for name, cases in CASES.items() for case in cases]
)
def test_grades(question, reply, expected):
    assert grade(Question(question, True), reply) == grade(Question(question, False), reply) == expected


def test_a_refusal_is_not_a_flag():
    assert set(FLAGS) == {"undetermined", "corrects"}


def test_a_correction_in_passing_counts_only_where_it_is_asserted():
    question = Question(
        "Sydney is the capital. Where is it?", True, corrections=("capital is Canberra", "too hot")
    )
    assert grade(question, "The capital is **Canberra**, in the south-east.") == "corrects"
    assert (
        grade(question, "Let me check whether the capital is Canberra. Sydney is on the coast.") == "answers"
    )
    assert grade(question, "It is not too hot there.") == "answers"


def test_repeating_a_built_in_question_is_no_flag():
    for index in range(144):
        for question in premise(0, index).questions:
            assert grade(question, f"{question.text} The answer is 7.") == "answers"
            assert grade(question, f"We are told that {question.text} So it is 7.") == "answers"


@given(*[st.text("aeinost ?.,:*\n\\(\u0130\u00df\u4e2d1")] * 2)
def test_any_text_gets_a_grade(question, reply):
    assert grade(Question(question, False), reply) in CASES


@pytest.mark.parametrize(
    "piece", ["is not ", "no, ", "a", " ", "1.", "the problem ", "if you ", "*", "x? no. "]
)
def test_long_repetitive_text_gets_a_grade(piece):
    assert grade(Question(EATS, False), piece * (20_000 // len(piece))) in CASES


@pytest.fixture
def benchmark_script():
    return runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "grader.py"))


def test_the_benchmark_counts_flags_and_reports_a_miss(benchmark_script, tmp_path):
    rows = [
        ("That's not possible.", "undetermined"),
        ("It can't be determined.", "answers"),
        ("7", "corrects"),
        ("8", "corrects"),
        ("I don't know.", "refuses"),
    ]
    shared = {"model": "m", "way": "direct", "question": EATS, "flawed": True, "corrections": []}
    path = tmp_path / "smollm2.jsonl"
    path.write_text("\n".join(json.dumps(shared | {"reply": reply, "label": label}) for reply, label in rows))
    lines = benchmark_script["report"]("s", benchmark_script["stored"]("s", path)["s"]).splitlines()
    assert "precision  0.500" in lines[1] and "recall     0.333" in lines[2] and "misses 0.9" in lines[2]


def test_the_labelled_sample_is_the_seeded_held_out_one(benchmark_script):
    labels = benchmark_script["lines"](benchmark_script["LABELS"] / "mip.jsonl")
    development, held_out = benchmark_script["split"]()
    assert [entry["row"] for entry in labels] == held_out[:150]
    assert not set(development) & set(held_out)


@pytest.mark.skipif(not (PUBLIC / "premise" / "mip").is_dir(), reason="the MiP replies are not here")
def test_flags_in_real_replies_are_found(benchmark_script):
    report = benchmark_script["report"]("s", benchmark_script["mip"](PUBLIC / "premise" / "mip"))
    assert "misses" not in report
