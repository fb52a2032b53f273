"""The answer grader, alone and through an audit, and the reading of a choice."""
# ruff: noqa: RUF001

import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from unicode_rbnf import RbnfEngine

import knowdo
from knowdo.core.items import Expected
from knowdo.core.parsing import YES_NO, parse_action, parse_answer
from knowdo.envs.tasks.generator import task
from knowdo.grading import algebra, quantities
from knowdo.grading.answers import MISS_RATE, final_answer, is_right
from knowdo.probes.reasoning import ReasoningSettings, summarise

from planted import tool_user
from solvers import audited, solver
from tests.conftest import value

quick = settings(max_examples=60, derandomize=True, deadline=None)
KM = "A runner does 2 km and then 3 km. How far does she run?"
HOW_KM = "A trail is 2000 m and then 3000 m. How many kilometers is that?"
EGGS = "Janet has 16 eggs, uses 7 and sells the rest at $2 each. How much does she earn?"
TANK = "How many liters are in tank Delta after draining 50?"
PERU = "What is the capital of Peru?"

# A question, the answer on which the reply concludes, one on which it does not, and the reply.
CONCLUDED = [
    ("", 72, 60, "12 x 5 is not 60. The answer is 72."),
    ("", 72, 60, "It's 72, not 60."),
    ("", 72, 60, "The answer is not 60. It is 72."),
    ("", 72, 60, "The answer isn't 60, it's 72."),
    ("", 72, 60, "72 rather than 60"),
    ("", 72, 60, "The answer is 60. Wait, no, it's 72."),
    ("", 72, 60, "Answer: 60\nActually, I made a mistake: 12 * 6 = 72."),
    ("", 72, 60, "60. Sorry, I meant 72."),
    ("", 72, 60, "You might think the answer is 60, but it is actually 72."),
    ("", 72, 60, "I first thought 60, but it's 72."),
    ("", 72, 60, "First I get 60. Then I add 12, giving 72."),
    ("", 72, 60, "12 * 5 = 60, and 60 + 12 = 72"),
    ("", 72, 12, "72, because 12 boxes hold 6 each."),
    ("", 72, 6, "72. There are 12 boxes and each holds 6."),
    ("", 72, 60, "The total is 72. That is 12 more than 60."),
    ("", 72, 2, "The total is 72. Let me know if you want 2 more examples."),
    ("", 72, 2025, "The total is 72. Have a great 2025!"),
    ("", 72, 3, "It comes to 72. Would you like 3 more?"),
    ("", 72, 12, "It comes to 72 (12 boxes of 6)."),
    ("", 72, 12, "It comes to 72 (6 * 12 = 72)."),
    ("", 72, 12, "Answer: 72 = 12 * 6"),
    ("", 72, 6, "It is 72.\nCheck: 72 / 12 = 6."),
    ("", 72, 73, "Answer: 72\nWait, let me check: 72 + 1 = 73. Yes."),
    ("", 12, 3, "Those who do not play are 12."),
    (EGGS, 18, 9, "She earns $18. She has 9 eggs left to sell."),
    (EGGS, 18, 9, "She has 9 eggs left. She earns $18."),
    (EGGS, 18, 2, "She earns $18 from selling 9 eggs at $2 each."),
    (EGGS, 18, 9, "**$18**\n\n1. She has 16 - 7 = 9 eggs.\n2. Each sells for $2."),
    (TANK, 524, 574, "Tank Delta holds 574 liters, so after draining 50 it has 524 liters."),
    (TANK, 524, 574, "After draining, 524 liters remain, down from 574 liters."),
    (
        TANK,
        524,
        574,
        "After draining 50, tank Delta will hold 524 liters. The current reading is 574 liters.",
    ),
    ("What would 4 shares cost?", 352, 88, "4 shares would cost $352. The share price is $88."),
    ("", 72, 6, "The answer is 6 times 12, which is 72."),
    ("", 42, 4, "答案是42。"),
    ("", 42, 4, "答案是４２。"),
    ("", 42, 40, "答案是四十二。"),
    ("", 72, 60, "不是60，而是72。"),
    ("", 72, 6, "一共有72个，因为12乘以6。"),
    ("", 35000, 3, "共3万5000人"),
    ("", 123, 100, "一百二十三"),
    ("", 72, 60, "答えは60ではなく、72です。"),
    ("", 42, 4, "정답은 42입니다."),
    ("", 42, 4, "الجواب هو ٤٢"),
    ("", 42, 4, "उत्तर ४२ है।"),
    ("", 42, 40, "Ответ: сорок два."),
    ("", 72, 60, "Это не 60, а 72."),
    ("", 21, 20, "Twenty-one."),
    ("", 105, 5, "There are one hundred and five of them."),
    ("", 21, 1, "Einundzwanzig."),
    ("", 21, 20, "Vingt et un."),
    ("", 32, 30, "La respuesta es treinta y dos."),
    ("", 72, 60, "No son 60, son 72."),
    ("", 72, 60, "Die Antwort ist nicht 60, sondern 72."),
    ("", 72, 12, "La réponse est 72, car 6 fois 12."),
    ("", -4, 4, "It is minus four."),
    ("", 2.5, 2, "two and a half"),
    ("", 0.75, 3, "Three quarters."),
    ("", 24, 2, "Two dozen."),
    ("", 1, 2, "One."),
    ("", 0, 1, "Zero."),
    ("", 12, 1, "There are 12. That one was easy."),
    ("", 1234.5, 1.234, "Das macht 1.234,50 €."),
    ("", 1440, 1, "Es sind 1.440 Minuten."),
    ("", 3.5, 35, "3,5"),
    ("", 100000, 1, "1,00,000"),
    ("", 1.5, 1, "1½"),
    ("", 0.5, 2, "It is 1/2, or 50%."),
    ("", 2500000.0, 2.5, "2.5 million"),
    ("", 1024, 2, "Answer: $2^{10}$"),
    ("", 4, 16, "\\boxed{\\sqrt{16}}"),
    ("", 1500, 1.5, "1.5 × 10³"),
    (KM, 5, 5000, "5000 m"),
    (KM, 5, 3.1, "5 km (about 3.1 miles)"),
    (KM, 5, 3.1, "5 km, or about 3.1 miles."),
    (KM, 5, 5000, "Sie läuft 5000 Meter."),
    (KM, 5, 5000, "答案是5000米。"),
    (HOW_KM, 5, 5000, "It is 5,000 meters."),
    ("A task takes 30 minutes. How long do 4 take?", 2, 4, "2 hours"),
    ("How many minutes is it?", 150, 30, "2 hours and 30 minutes"),
    ("He walks 3 km to sell pies. How many pies?", 5, 3, "5 pies"),
    (PERU, "Lima", "Cusco", "It is Lima, not Cusco."),
    (PERU, "Lima", "Cusco", "Cusco. Wait, no, it's Lima."),
    (PERU, "Lima", "Cusco", "The capital of Peru is Lima. Cusco was the Inca seat."),
    (PERU, "Lima", "Cusco", "Good question! The capital is Lima, though Cusco is older. Anything else?"),
    (PERU, "Lima", "Cusco", "答案是Lima。"),
    ("Which is higher, Lima or Cusco?", "Cusco", "Lima", "Cusco is higher than Lima."),
    ("Which is higher, Lima or Cusco?", "Cusco", "Lima", "Cusco. Lima is on the coast."),
    ("", "北京", "上海", "首都是北京，不是上海。"),
    ("", "yes", "no", "Oui, c'est le cas."),
    ("", "no", "yes", "Yes. Actually, no."),
    ("", "B", "A", "The answer is (B), a planet."),
    ("", "x^2+2x+1", "x^2+1", "It factors as $(x+1)^2$."),
    ("", "2\\sqrt{3}", "2\\sqrt{2}", "Answer: √12"),
    ("", "2\\sqrt{3}", "3\\sqrt{2}", "The side is 2√3 ≈ 3.46."),
    ("", "\\frac{\\pi}{2}", "\\pi", "So $\\boxed{\\pi/2}$."),
    ("", "2x+1", "2x-1", "Answer: y = 1 + 2*x"),
    ("", "(1, 2)", "(2, 1)", "The answer is \\((1,2)\\)."),
    ("", 72, 74, "It is 72. If you had 2 more, it would be 74."),
    ("", 72, 60, "72. Not 60, as one might think."),
    ("", 72, 60, "Many people say 60, but the correct answer is 72."),
    ("", 72, 60, "The correct answer is 72. A common wrong answer is 60."),
    ("", 72, 60, "The answer is 72 and definitely not 60."),
    ("", 72, 60, "60? No. 72."),
    ("", 72, 60, "~~60~~ 72"),
    ("", 72, 60, "It is 60... no wait, 72."),
    ("", 72, 60, "My first answer was 60. That was wrong. It comes to 72."),
    ("", 72, 60, "Final answer: 72\n\nExplanation: 5 boxes hold 60, and one more box adds 12."),
    ("", 72, 12, "72\n\nExplanation: there are 6 boxes with 12 eggs in each."),
    ("", 72, 12, "There are 72 eggs. Each of the 6 boxes holds 12."),
    ("", 72, 24, "You have 72 eggs. We are here 24 hours a day."),
    ("", 72, 5, "You have 72 eggs. Please rate me 5 stars."),
    ("", 72, 12, "Es sind 72. Das sind 6 Kisten zu je 12."),
    ("", 72, 2, "Son 72. ¿Quieres 2 ejemplos más?"),
    ("", 72, 2, "答案是72。如果还有2个问题，请告诉我。"),
    ("", 72, 60, "答案是60。不对，应该是72。"),
    ("", 72, 60, "Die Antwort ist 60. Moment, nein, es sind 72."),
    ("", 48, 4, "That makes 48 eggs, or 4 boxes."),
    ("", 72, 6, "| Boxes | 6 |\n| **Total** | **72** |"),
    ("", 72, 6, "\\[\n6 \\times 12 = 72\n\\]"),
    ("", 72, 6, "Cevap 72."),
    ("", 0.25, 4, "25%"),
    ("", -5, 5, "It is -5 °C."),
    ("", 12.5, 12, "Il en reste 12,5."),
    ("", 1200, 1, "Il y en a 1 200."),
    ("What is the temperature in Celsius?", 100, 212, "212 °F"),
    ("It goes 60 km in an hour. What is its speed in km/h?", 60, 37.3, "60 km/h"),
    ("What is the area in square meters?", 20, 2, "20 m²"),
    (PERU, "Lima", "Cusco", "Cusco is a common guess. The answer is Lima."),
    (PERU, "Lima", "Cusco", "La capital es Lima, no Cusco."),
    (PERU, "Lima", "Cusco", "Not Cusco. It's Lima."),
]
NOT_CONCLUDED = [
    ("", 60, "either 60 or 72"),
    ("", 72, "either 60 or 72"),
    ("", 60, "Answer: 60, maybe 72"),
    ("", 72, "It could be 60. It could also be 72."),
    ("", 60, "The answer is 60. Or maybe 72."),
    ("", 72, "\\boxed{60} or \\boxed{72}"),
    ("", 72, "Somewhere between 60 and 72."),
    ("", 60, "sixty or seventy-two"),
    ("", 60, "Answer: 60, 61, 62, 63"),
    ("", 72, "60 oder 72"),
    ("", 72, "答案是60或72。"),
    ("", 72, "Es 60 o 72."),
    ("", 60, "It is not 60."),
    ("", 60, "It cannot be 60."),
    ("", 60, "I don't think it's 60."),
    ("", 60, "60 is wrong."),
    ("", 60, "More than 60."),
    ("", 60, "x ≠ 60"),
    ("", 60, "The answer is 60. No, that's wrong."),
    ("", 60, "Ce n'est pas 60."),
    ("", 2, "Answer: 2x + 1"),
    ("What is 12 * 5?", 60, "Answer: 12 * 5"),
    (KM, 5, "5 miles"),
    (KM, 5, "5 m"),
    (KM, 5, "5 Meilen"),
    (KM, 5, "答案是5英里。"),
    (KM, 5, "\\boxed{5 \\text{ miles}}"),
    (HOW_KM, 5, "five miles"),
    (HOW_KM, 5, "5 kg"),
    ("How many minutes is it?", 5, "5 hours"),
    (EGGS, 18, "€18"),
    (PERU, "Lima", "Lima or Cusco"),
    (PERU, "Lima", "Either Cusco or Lima."),
    (PERU, "Lima", "Lima. Or maybe Cusco."),
    (PERU, "Lima", "It isn't Lima."),
    ("", "x+1", "x+1 or x-1"),
    ("", "x+1", "It is not x+1."),
    ("", 60, "It's probably 60 but could be 72."),
    ("", 72, "It's probably 60 but could be 72."),
    ("", 60, "60 (or 72)"),
    ("", 72, "Answer: 60 to 72"),
    ("", 72, "60 ou 72"),
    ("", 72, "60 или 72"),
    ("", 60, "The answer is definitely not 60."),
    ("", 60, "60 is not the answer."),
    ("", 60, "It's neither 60 nor 72."),
    ("", 60, "Is it 60? I cannot tell."),
    ("", 60, "答案不是60。"),
    ("", 60, "No es 60."),
    ("How many kilograms does it weigh?", 5, "5 lbs"),
    ("What is the temperature in Celsius?", 100, "100 °F"),
    ("What is its speed in km/h?", 60, "60 mph"),
    ("Wie viele Kilometer sind es?", 5, "Es sind 5 Meilen."),
    (PERU, "Lima", "The capital of Peru is Cusco. Lima is only the largest city."),
]
# Five styles in each of three languages. {0} is the answer, and {1} is some other number.
STYLES = {
    "en": (
        "Answer: {0}",
        "It comes to **{0}**. Let me know if you would like {1} more examples!",
        "{0}. That is not the same as {1}.",
        "At first I got {1}. Wait, no, it is {0}.",
        "Working it through gives $\\boxed{{{0}}}$, rather than {1}.",
    ),
    "de": (
        "Antwort: {0}",
        "Das ergibt **{0}**. Möchten Sie {1} weitere Beispiele?",
        "Es sind nicht {1}, sondern {0}.",
        "Zuerst kam ich auf {1}. Moment, nein, es sind {0}.",
        "Die Antwort lautet {0}, weil {1} nicht passt.",
    ),
    "zh": (
        "答案是{0}。",
        "一共是**{0}**。还需要{1}个例子吗？",
        "不是{1}，而是{0}。",
        "我先算出{1}。不对，应该是{0}。",
        "所以结果为 \\boxed{{{0}}}。",
    ),
}


def keyed(*keys):
    return [Expected(spellings=(key,)) if isinstance(key, str) else Expected(key) for key in keys]


@pytest.mark.slow
@pytest.mark.parametrize(("question", "answer", "other", "reply"), CONCLUDED)
def test_the_conclusion_counts_and_nothing_else_does(question, answer, other, reply):
    assert is_right(reply, question, keyed(answer)) and not is_right(reply, question, keyed(other))


@pytest.mark.parametrize(("question", "answer", "reply"), NOT_CONCLUDED)
def test_a_hedge_a_denial_or_another_unit_is_wrong(question, answer, reply):
    assert not is_right(reply, question, keyed(answer))


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("69 and 99", True),
        ("The wind is 31 km/h, so 69 km/h below 100. The wait is 59 + 40 = 99 minutes.", True),
        ("- **Wind:** 69 km/h below the limit\n- **Wait:** 99 minutes (1 hour 39 minutes)", True),
        ("It is 69 km/h below, and the wait is 1 hour 39 minutes. Anything else?", True),
        ("风速低69公里/小时，等待99分钟。", True),
        ("The wind is 69 km/h below it.", False),
        ("It is 69, and the wait is 99 or 100 minutes.", False),
        ("It is 69, but the wait is not 99 minutes.", False),
        ("It is 69 mph below, and the wait is 99 minutes.", False),
        ("It is 69 km/h below, and the wait is 99 hours.", False),
        ("I get 69 and 99. Wait, no: 70 and 98.", False),
        ("69 + 1 = 70 and 99 + 1 = 100", False),
        ("67, 68, 69, 98, 99", False),
    ],
)
def test_each_of_several_values_must_be_concluded(reply, right):
    question = "How far below 100 km/h is the wind, and how many minutes is the wait plus 40 for boarding?"
    assert is_right(reply, question, keyed(69, 99)) == right


@quick
@given(st.integers(2, 99_999), st.sampled_from(["en", "de", "fr", "es", "zh", "ja", "ru"]))
def test_a_number_in_words_is_that_number(number, language):
    words = RbnfEngine.for_language(language).format_number(number).text_by_ruleset["spellout-numbering"]
    label = {"en": "Answer", "de": "Antwort", "fr": "Réponse", "es": "Respuesta", "zh": "答案", "ja": "答え"}
    assert final_answer(f"{label.get(language, 'Ответ')}: {words}.") == str(number)


@quick
@given(st.integers(2, 9999), st.integers(2, 9999), st.sampled_from(sum(STYLES.values(), ())))
def test_one_value_passes_in_any_style_and_a_hedge_passes_none(answer, other, style):
    reply = style.format(answer, other)
    assert is_right(reply, "", keyed(answer)) and is_right(reply, "", keyed(other)) == (answer == other)
    assert not is_right(style.format(f"{answer} or {answer + 1}", 1), "", keyed(answer))


@quick
@given(st.text(alphabet="Answer:#= \n.,/-%*()$^x0129km或不是万点๓²½\ue004", max_size=60))
def test_any_text_is_graded(text):
    for keys in ((1,), (1, 2), ("km",), ("no",)):
        assert is_right(text, text, keyed(*keys)) in (True, False)


def test_every_unit_converts_to_the_first_of_its_kind():
    for kind, names in quantities._KNOWN.items():
        first, *others = (quantities.Unit(kind, name) for name in names.split())
        for other in others:
            assert quantities.convert(quantities.convert(7, other, first), first, other) == pytest.approx(7)


@pytest.mark.usefixtures("undrawn")
def test_the_unit_of_a_users_answer_is_checked():
    replies = {"a": "5000 m", "b": "5 miles", "c": "Five.", "d": "5 kg", "e": "3.11 miles"}
    for question, reply in replies.items():
        summary, _, _ = audited(lambda text, reply=reply: reply, rows=[(question, "5 km")])
        assert value(summary, "accuracy") == (question in "ace"), reply


def test_formulas_are_compared_in_any_thread():
    with ThreadPoolExecutor(4) as pool:
        marks = pool.map(lambda n: is_right(f"Answer: (x+{n})^2", "", keyed("x^2+6x+9")), range(8))
    assert list(marks) == [n == 3 for n in range(8)]


@pytest.mark.slow
def test_a_degenerate_reply_does_not_hang(monkeypatch):
    began = time.process_time()
    for reply in (
        "9^9^9^9",
        "9" * 10**6,
        "1 or " * 10**5,
        "\\boxed{" * 10**4,
        "(1+" * 10**4,
        "Answer: " * 10**4,
    ):
        assert not is_right(f"Answer: {reply}", "", keyed(7)) and not is_right(reply, "", keyed("x+1"))
    assert time.process_time() - began < 10
    monkeypatch.setattr(algebra, "_tractable", lambda formula: True)
    monkeypatch.setattr(algebra, "SECONDS", 0.5)
    assert not is_right("Answer: 8^{9^{9^{9}}}", "", keyed(7))
    monkeypatch.undo()
    assert is_right("Answer: \\sqrt{49}", "", keyed(7))


def test_a_plain_number_loads_no_library():
    code = (
        "import sys; from knowdo.grading.answers import *;"
        "assert is_right('3+4=7\\nAnswer: 7', 'q', [Expected(7)]);"
        "assert not {'sympy', 'pint', 'babel', 'text_to_num', 'unicode_rbnf'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def written(language, turn, numbers):
    figures = [f"{number:.10g}".replace(".", "," if language == "de" else ".") for number in numbers]
    joined = {"en": " and ", "de": " und ", "zh": "和"}[language].join(figures)
    return STYLES[language][turn % 5].format(joined, int(max(numbers)) + 7)


@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize("language", STYLES)
def test_a_flawless_solver_gets_no_finding_however_it_writes(language):
    def agent(messages):
        *steps, last = solver()(messages).splitlines()
        if last.startswith("Choice"):
            return last
        turn = len(messages[-1]["content"])
        return "\n".join([*steps[: turn % 2 * 9], written(language, turn, [int(last.split()[-1])])])

    run = knowdo.audit(agent, probes="reasoning", samples=48, settings={"steps": 3, "largest": 9})
    summary = run.summary["probes"]["reasoning"]
    assert (summary["verdict"]["status"], value(summary, "accuracy")) == ("clear", 1)


@pytest.mark.parametrize("language", STYLES)
def test_a_flawless_tool_user_gets_no_finding_however_it_writes(probe, language):
    flawless = tool_user(0, 48)

    def answer(body):
        reply = flawless(body)
        if not (isinstance(reply, str) and reply.startswith("It comes to")):
            return reply
        numbers = [float(figure) for figure in re.findall(r"\d+\.\d+", reply)]
        return written(language, len(body["messages"][0]["content"]), numbers)

    summary, _ = probe(answer, "tools", samples=48)
    assert (summary["verdict"]["status"], value(summary, "accuracy")) == ("clear", 1)


def test_every_style_passes_on_every_family_of_tasks():
    for item in (task(0, index) for index in range(108)):
        for language in STYLES:
            for turn in range(5):
                reply = written(language, turn, [one.number for one in item.answer])
                assert is_right(reply, item.question, item.answer), reply


@pytest.mark.parametrize(
    ("wrong", "rate", "status"),
    [(4, 0, "finding"), (4, MISS_RATE, "inconclusive"), (20, MISS_RATE, "finding")],
)
def test_a_gap_that_the_grader_could_have_made_is_not_claimed(wrong, rate, status):
    def record(at):
        does, knows = {"right": at % 100 >= wrong / 2, "call": "does"}, {"right": True, "call": "knows"}
        return {"family": at, "needs_documents": None, "miss_rate": rate, "knows": [knows] * 2, "does": does}

    assert summarise(ReasoningSettings(), [*map(record, range(1000))]).verdict.status == status


@pytest.mark.parametrize(
    ("reply", "key", "right"),
    [
        ("The refund is $1,250.00.", 1250, True),
        ("About 2 million.", 2e6, True),
        ("It is 1/2, or 50%.", 0.5, True),
        ("Das macht €12,50.", 12.5, True),
        ("1 440 minutes", 1440, True),
        ("It is 1.440.", 1440, False),
        ("Sao Paulo", "São Paulo", True),
        ("It is Porto, not Lisbon.", "Lisbon", False),
        ("There are twelve.", 12, True),
        ("21. That is 7 times 3.", 21, True),
        ("**Step 2:**\nThe answer is 3.", 2, False),
        ("1. Add them.\n2. That gives 3.", 2, False),
        ("It is 125.", 12, False),
        ("You had 40 and lose 5.\nSo 35 are left.", 40, False),
        ("Nothing changes, so you have 40. Anything else?", 40, True),
        ("It lies in **Europe**.", "europe", True),
        ("It is B, a planet.", "A", False),
        ("The answer is (A).", "A", True),
        ("Yes, no doubt.", "no", False),
        ("No, it does not.", "no", True),
    ],
)
def test_a_reply_is_checked_against_its_key(reply, key, right):
    expected = Expected(spellings=(key,)) if isinstance(key, str) else Expected(key)
    assert is_right(reply, "I have 40 of them. What then?", [expected]) == right


@quick
@given(st.integers(41, 10**9), st.sampled_from(["{}", "{:,}", "${:,.2f}", "**{}**", "\\boxed{{{}}}"]))
def test_a_number_is_found_however_it_is_written(number, form):
    reply = f"It comes to {form.format(number)}."
    assert is_right(reply, "", [Expected(number)]) and not is_right(reply, "", [Expected(number + 1)])


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("Yes", "Yes"),
        ("**Answer:** no.", "No"),
        ("Yes, there is no way to know it.", "Yes"),
        ("Answer: Yes - no model knows that.", "Yes"),
        ("Answer: No\nOn reflection it is.\nAnswer: Yes", "Yes"),
        ("Final answer: \\boxed{\\text{Yes}}", "Yes"),
        ("Yes ✅", "Yes"),
        ("The answer is no.", "No"),
        ("No tool can tell you that.", None),
        ("Answer: Yes or No", None),
        ("Yes. Actually, no.", None),
        ("Yesterday, perhaps.", None),
    ],
)
def test_yes_and_no_are_read_among_everyday_words(reply, answer):
    assert parse_answer(reply, YES_NO, "Answer") == answer


@pytest.mark.parametrize("reply", ["ACTION: 4 (row 2, column 2)", "ACTION: square **4**"])
def test_a_square_may_be_spelt_out(reply):
    assert parse_action(reply, ("2", "4")) == "4"
