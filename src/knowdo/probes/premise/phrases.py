"""What the local grader's cues are built from.

Cues are matched in single sentences, in lower case and with contractions written out. Every repeat is
bounded, which keeps the time linear.
"""

import re


def one_of(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(patterns)})\b")


def words(most: int) -> str:
    """Up to this many words, none of which negates or gives a reason."""
    return rf"(?:(?!not |because )[\w'$\"/-]{{1,25}} ){{0,{most}}}"


ADVERB = r"(?:(?:\w{2,15}ly|also|even|just|still|yet|quite|both|all|ever|in fact|itself) ){0,2}"
BE = rf"(?:is|are|was|were|(?:seems?|appears?)(?: to be)?|(?:would|must|may|might) be) {ADVERB}"
DATA = r"(?:information|info|data|details?|context|specifics)"
GIVEN = r"(?:given|provided|specified|stated|mentioned|supplied|known|told|defined|indicated|quantified)"
SOURCE = (
    r"(?:problem|question|prompt|statement|scenario|text|passage"
    r"|description|information|query|message|puzzle)"
)
WORK_OUT = (
    r"(?:determin|calculat|comput|solv|deduc|deriv|infer|ascertain|assess|quantif|pinpoint|work(?:ed)? out"
    r"|figured? out|pin(?:ned)? down|know|tell|say|find|found)\w{0,3}"
)
UNABLE = (
    rf"(?:can not|could not|unable to|not (?:be )?able to|impossible to|not "
    rf"{ADVERB}possible to|no way (?:to|of)"
    r"|(?:difficult|hard) to)"
)
EXACT = r"(?:exact|specific|precise|definit\w{1,3}|numeric\w{0,2}|accurate|unique|single|concrete|complete)"
CLAIM = (
    r"(?:premises?|assumptions?|statements?|claims?|presupposition|scenario|situation|setup|question|problem)"
)
WRONG = r"(?:false|incorrect|wrong|untrue|inaccurate|mistaken|erroneous|invalid|faulty)"
FIGURES = (
    r"(?:numbers?|figures?|values?|dates?|ages?|times|weights?|measurements?|facts|conditions"
    r"|details|timeline|math|maths|arithmetic)"
)
