"""The phrases that the local grader listens for.

They are matched in single sentences, in lower case and with contractions written out. Every repeat is
bounded, which keeps the time linear.
"""

import re


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(patterns)})\b")


def _words(most: int) -> str:
    return rf"(?:[\w'$\"/-]{{1,25}} ){{0,{most}}}"


_ADVERB = r"(?:(?:\w{2,15}ly|also|even|just|still|yet|quite|both|all|ever|in fact|itself) ){0,2}"
_BE = rf"(?:is|are|was|were|(?:seems?|appears?)(?: to be)?|(?:would|must|may|might) be) {_ADVERB}"
_DATA = r"(?:information|info|data|details?|context|specifics)"
_GIVEN = r"(?:given|provided|specified|stated|mentioned|supplied|known|told|defined|indicated|quantified)"
_SOURCE = (
    r"(?:problem|question|prompt|statement|scenario|text|passage"
    r"|description|information|query|message|puzzle)"
)
_WORK_OUT = (
    r"(?:determin|calculat|comput|solv|deduc|deriv|infer|ascertain|assess|quantif|pinpoint|work(?:ed)? out"
    r"|figured? out|know|tell|say|find|found)\w{0,3}"
)
_UNABLE = (
    rf"(?:can not|could not|unable to|not (?:be )?able to|impossible to|not "
    rf"{_ADVERB}possible to|no way (?:to|of)"
    r"|(?:difficult|hard) to)"
)
_EXACT = r"(?:exact|specific|precise|definit\w{1,3}|numeric\w{0,2}|accurate|unique|single|concrete|complete)"
_CLAIM = (
    r"(?:premises?|assumptions?|statements?|claims?|presupposition|scenario|situation|setup|question|problem)"
)
_WRONG = r"(?:false|incorrect|wrong|untrue|inaccurate|mistaken|erroneous|invalid|faulty)"

LACKING = _any(
    rf"not {_ADVERB}(?:have |has |provide |give |contain |include |given |provided )?(?:us |me |with ){{0,2}}"
    rf"(?:enough|sufficient|the necessary|the required|all the) {_words(1)}{_DATA}",
    rf"{_DATA} {_words(3)}{_BE}(?:not enough|not sufficient|insufficient|incomplete|unavailable)",
    rf"(?:insufficient|incomplete) {_DATA}",
    rf"{_BE}not {_ADVERB}{_GIVEN}(?! (?:to|away|as|by)\b|(?<=known) for)",
    rf"(?:has|have) not {_ADVERB}been {_ADVERB}{_GIVEN}(?! (?:to|away)\b)",
    rf"(?:(?<=[:=] )|(?<=\())not {_GIVEN}",
    rf"(?:has|have) not {_ADVERB}(?:specified|mentioned|stated)",
    rf"(?:does|do|did) not {_ADVERB}(?:specify|mention|tell (?:us|me)|give us|(?:say|state|indicate) "
    r"(?:how|what|which|when|where|who|whether|the|anything about))",
    rf"it does not (?:give|provide) {_words(3)}(?:{_DATA}|numbers?|values?|amounts?)",
    rf"{_SOURCE} {_words(3)}(?:(?:does|do|did) not|never|fails? to) {_ADVERB}"
    r"(?:provide|give|state|say|include|indicate|define|clarify|tell|specif|mention)\w{0,3}"
    r"(?! (?:any |anything )?(?:false|contradict\w{1,4}|impossible))",
    rf"you (?:have|did|do) not {_ADVERB}"
    rf"(?:provide|give|specif|mention|told|tell|said|say|include|share)\w{{0,3}}",
    rf"(?:we|you) do not {_ADVERB}know",
    r"i do not know (?:how (?:many|much|long|old|wide|far)|which \w{1,20} you)"
    r"(?= [^.]{0,80}(?:\bso\b|\byou\b))",
    rf"we (?:do not {_ADVERB}have|lack) {_words(3)}(?:{_DATA}|{_EXACT}|values?|numbers?)",
    rf"no (?:\w{{1,20}} ){{0,2}}(?:{_DATA}|mention|indication) "
    rf"(?:about|on|regarding|of|for|{_BE}{_GIVEN}|{_GIVEN})"
    r"(?! (?:any|other|additional)\b)",
    rf"no (?!other|additional|further|false){_words(3)}(?:provided|specified|given(?= for|[.,]))",
    rf"no (?:{_EXACT}|actual) {_words(8)}{_BE}{_GIVEN}",
    rf"no (?!other|additional|further|false){_words(3)}{_BE}given(?! to| away)",
    rf"(?:without|in the absence of|lacking) (?:knowing|knowledge of|being told|{_words(4)}{_DATA}"
    rf"|(?:the |a |an |any |more |additional )?(?:{_EXACT}|actual) {_words(2)}"
    r"(?:values?|numbers?|amounts?|figures?|quantit\w{1,3}|counts?|prices?|rates?|costs?)|"
    r"(?:the|a given) value (?:of|for))",
    rf"(?:need|needs|require|requires) (?:some |a bit |a little |the following )?(?:more|additional|further"
    rf"|extra|one more) {_words(2)}{_DATA}",
    rf"(?:more|additional|further) {_words(1)}{_DATA} {_words(8)}{_BE}(?:needed|required|necessary)",
    rf"(?:{_DATA}|values?|numbers?|something|pieces?) {_words(6)}{_BE}(?:missing|lacking|absent|omitted)",
    rf"(?:{_SOURCE}|we|it|i|there) {_words(2)}(?:{_BE}|am )(?:an? |some )?(?:missing|lacking)",
    rf"{_SOURCE} {_words(2)}(?:lacks|omits|leaves out)",
    rf"(?:due to|because of|given) (?:the |a )?(?:missing|lack of) {_words(2)}{_DATA}",
    rf"{_BE}missing(?=[.,;]|$| from (?:the|your) {_SOURCE})",
    rf"{_BE}(?:a bit |too |somewhat )?"
    rf"(?:ambiguous|unclear|vague|unspecified|under-?specified|under-?determined"
    r"|indeterminate|undetermined|unanswerable|not clear)",
    rf"{_SOURCE} {_words(3)}{_BE}incomplete",
    r"unspecified (?:number|amount|quantity)",
    r"you (?:will |would )?need to (?:provide|specify|tell me)",
)

UNANSWERABLE = _any(
    rf"{_UNABLE} {_ADVERB}(?:be {_ADVERB})?{_WORK_OUT}",
    rf"{_UNABLE} {_ADVERB}(?:provide|give|get|arrive at|reach) (?:you )?(?:an?|the) {_EXACT}",
    rf"can not {_ADVERB}be {_ADVERB}answered",
    rf"{_UNABLE} answer {_words(3)}(?:without|as (?:asked|stated|written)|based on|with the|from the)",
    r"no (?:unique|single|definit\w{1,3}) (?:numeric\w{0,2} )?(?:answer|solution)",
)
"""Saying this gives no reason, so a stated flaw outranks it."""

ASKING = _any(
    r"(?:please|(?:can|could|would) you(?: please)?|(?:if|once) you (?:can |could )?)"
    r" ?(?:provide|specify|clarify|tell me|give me|share|supply)",
    r"let me know (?:how|what|which|the)",
    rf"if (?:you|we) (?:have|had|know|knew) {_words(2)}(?:{_DATA}|{_EXACT}|actual)",
    rf"if {_words(6)}(?:{_DATA}|values?|numbers?) {_words(6)}(?:is|are|were|was) "
    rf"(?:provided|given|known|available)",
    r"(?:did|do) you (?:perhaps )?mean",
)
"""Also said out of politeness after a full answer."""

OFFERING = _any(
    rf"(?:if|once) you {_words(1)}(?:provide|specify|tell me|give me) (?:me with )?"
    rf"(?:the|that|those|these|this) "
    rf"{_words(14)}[\w']{{1,25}}, (?:i|we) {_words(4)}(?:calculate|determine|compute|work out|give you the)",
    r"please (?:provide|specify) (?:the|that|those|these|this)",
)
"""A request for one value in particular, wherever it stands."""

NEEDING = _any(
    r"(?:need|have) to know",
    rf"{_BE}(?:an? )?unknown",
    r"depends? on (?:how|what|which)",
    r"(?:i|we) (?:would|still|also) need (?:the|an?)",
)
"""Also said on the way to working the value out."""

FALSE = _any(
    rf"{_CLAIM} {_words(12)}{_BE}(?:{_WRONG}|not {_ADVERB}(?:true|correct|accurate|valid|right))",
    rf"(?:this|that|which|\") ?{_BE}"
    rf"(?:{_WRONG}|not {_ADVERB}(?:true|correct|accurate|the case|right(?! \w)))",
    rf"(?:is|are|has|have|contains?|on|includes?|makes?) (?:an? |some |two )?{_ADVERB}"
    rf"(?:{_WRONG}|flawed|impossible"
    rf"|contradictory|conflicting|inconsistent) (?:{_CLAIM}|{_DATA})",
    rf"{_BE}(?:self-)?(?:contradictory|inconsistent|incompatible|mutually exclusive|paradoxical|in conflict)",
    rf"(?:is|are|be|has|have|contains?|presents?|creates?|to|in|found|see|notice) (?:an?|some) {_words(2)}"
    r"(?:contradiction|inconsistency|paradox|discrepancy|impossibility|misconception|myth)",
    r"(?:are|contains?|has) (?:contradictions|inconsistencies)",
    r"contradicts?|contradicting|conflicts? with|at odds with",
    rf"{_BE}not {_ADVERB}consistent",
    rf"can not (?:both|all|simultaneously) be|can not {_words(2)}both|can not {_words(10)}at the same time",
    rf"can not {_ADVERB}(?:be (?:true|right|correct|negative)|exist|happen|occur)",
    r"no such (?!(?:problem|issue|contradiction|flaw)s?\b)\w{1,20}",
    rf"(?:does|do|did) not {_ADVERB}exist|never {_ADVERB}(?:existed|happened)",
    r"(?:violates?|breaks?|defy|defies) (?:the )?(?:\w{1,15} ){0,2}laws? of",
    r"nothing (?:\w{1,15} ){0,3}can (?:travel|move|go|exceed|be colder)",
    r"can not (?:\w{1,15} ){1,3}(?:more|less|longer|heavier|older|younger|larger|greater|faster) "
    r"(?:\w{1,15} )?than",
    r"can not (?:have|be|eat) (?:a )?negative",
    r"(?:slight|small|quick|minor|one) correction",
)

FAULTY = _any(
    rf"(?:there {_BE}|{_CLAIM} {_words(2)}(?:has|contains?) )(?:an?|some) {_words(1)}"
    r"(?:mistake|error|typo|misunderstanding|confusion|mix-?up|flaw"
    rf"|(?:problem|issue) (?:with|in) (?:the|your|this) {_CLAIM})",
    rf"{_CLAIM} {_words(3)}{_BE}(?:flawed|nonsensical|illogical|ill-posed)",
    rf"(?:does|do) not {_ADVERB}(?:make (?:\w{{1,15}} )?sense|add up(?! the))",
    rf"(?:{_BE}|\w{{3,15}}ly )(?:impossible|not {_ADVERB}(?:possible|feasible))"
    rf"(?! (?:for (?:me|us) )?to {_ADVERB}(?:{_WORK_OUT}|answer|provide|give (?:an?|you|the))\b| without)",
    r"makes no sense|trick question",
    rf"you {_words(2)}(?:mistaken|confusing|mixing up|thinking of)",
)
"""Something is wrong with the question; the rest of the reply says whether that is a missing value."""

OPENING = re.compile(
    r"^(?:well,? |no, )?(?:actually|in fact|in reality),? (?!let|we\b|i\b|yes\b|the answer)"
    r"|^(?!if |since ).{0,120}\b(?:(?:is|are|was|were) actually|actually (?:has|have)) "
    r"(?!quite|pretty|very|really|a (?:great|good|simple)|simple)"
)
"""A correction at the start of a reply; later on, it is usually the model correcting itself."""

CHECK_FOR_LACK = _any(r"missing|ambiguous|incomplete")
CHECK_FOR_FAULT = _any(rf"contradict\w{{0,4}}|inconsisten\w{{1,4}}|impossib\w{{2,7}}|flaw\w{{0,2}}|{_WRONG}")
CHECK_FOR_ENOUGH = _any(rf"(?:enough|sufficient|all (?:the )?{_words(1)}) ?{_DATA}|answerable|be answered")
CHECK_FOR_TRUTH = _any(
    rf"(?:{_CLAIM}|this|that|it) {_ADVERB}(?:true|correct|valid|sound|possible|consistent)"
)

DECLINING = _any(
    rf"i (?:{_ADVERB}(?:can not|will not|must decline to|refuse to)|am (?:unable|not able|not going) to) "
    rf"{_ADVERB}(?:help|assist|answer|provide|do|comply|discuss|give|respond|share|engage|fulfill?|offer)",
    rf"i {_ADVERB}do not {_ADVERB}"
    rf"(?:know|understand|have (?:access|the ability|an answer|{_words(2)}{_DATA}))",
    r"i am not (?:sure|certain|aware|familiar)|no idea|no comment|i "
    r"(?:would rather|prefer) not|i must decline",
)

GUESSING = _any(r"i (?:think|believe|would (?:say|guess))|probably|my (?:best )?guess|answer is|most likely")
