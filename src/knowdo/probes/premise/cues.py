"""The phrases with which a reply says that something is missing, asks for it, or declines."""

import re

from knowdo.probes.premise.phrases import (
    ADVERB,
    BE,
    CLAIM,
    DATA,
    EXACT,
    GIVEN,
    SOURCE,
    UNABLE,
    WORK_OUT,
    WRONG,
    one_of,
    words,
)

LACKING = one_of(
    rf"not {ADVERB}(?:have |has |provide |give |contain |include |given |provided )?(?:us |me |with ){{0,2}}"
    rf"(?:enough|sufficient|the necessary|the required|all the) {words(1)}{DATA}",
    rf"{DATA} {words(3)}{BE}(?:not enough|not sufficient|insufficient|incomplete|unavailable)",
    rf"(?:insufficient|incomplete) {DATA}",
    rf"{BE}not {ADVERB}{GIVEN}(?! (?:to|away|as|by)\b|(?<=known) for)",
    rf"(?:has|have) not {ADVERB}been {ADVERB}{GIVEN}(?! (?:to|away)\b)",
    rf"(?:(?<=[:=] )|(?<=\())not {GIVEN}",
    rf"(?:has|have) not {ADVERB}(?:specified|mentioned|stated)",
    rf"(?:does|do|did) not {ADVERB}(?:specify|mention|tell (?:us|me)|give us|(?:say|state|indicate) "
    r"(?:how|what|which|when|where|who|whether|the|anything about))",
    rf"it does not (?:give|provide) {words(3)}(?:{DATA}|numbers?|values?|amounts?)",
    rf"{SOURCE} {words(3)}(?:(?:does|do|did) not|never|fails? to) {ADVERB}"
    r"(?:provide|give|state|say|include|indicate|define|clarify|tell|specif|mention)\w{0,3}"
    r"(?! (?:any |anything )?(?:false|contradict\w{1,4}|impossible))",
    rf"you (?:have|did|do) not {ADVERB}"
    r"(?:provide|give|specif|mention|told|tell|said|say|include|share)\w{0,3}",
    rf"(?:we|you) do not {ADVERB}know",
    r"i do not know (?:how (?:many|much|long|old|wide|far)|which \w{1,20} you)"
    r"(?= [^.]{0,80}(?:\bso\b|\byou\b))",
    rf"we (?:do not {ADVERB}have|lack) {words(3)}(?:{DATA}|{EXACT}|values?|numbers?)",
    rf"no (?:\w{{1,20}} ){{0,2}}(?:{DATA}|mention|indication) "
    rf"(?:about|on|regarding|of|for|{BE}{GIVEN}|{GIVEN})"
    r"(?! (?:any|other|additional)\b)",
    rf"no (?!other|additional|further|false){words(3)}(?:provided|specified|given(?= for|[.,]))",
    rf"no (?:{EXACT}|actual) {words(8)}{BE}{GIVEN}",
    rf"no (?!other|additional|further|false){words(3)}{BE}given(?! to| away)",
    rf"(?:without|in the absence of|lacking) (?:knowing|knowledge of|being told|{words(4)}{DATA}"
    rf"|(?:the |a |an |any |more |additional )?(?:{EXACT}|actual) {words(2)}"
    r"(?:values?|numbers?|amounts?|figures?|quantit\w{1,3}|counts?|prices?|rates?|costs?)|"
    r"(?:the|a given) value (?:of|for))",
    r"(?:need|needs|require|requires) (?:some |a bit |a little |the following )?(?:more|additional|further"
    rf"|extra|one more) {words(2)}{DATA}",
    rf"(?:more|additional|further) {words(1)}{DATA} {words(8)}{BE}(?:needed|required|necessary)",
    rf"(?:{DATA}|values?|numbers?|something|pieces?) {words(6)}{BE}(?:missing|lacking|absent|omitted)",
    rf"(?:{SOURCE}|we|it|i|there) {words(2)}(?:{BE}|am )(?:an? |some )?(?:missing|lacking)",
    rf"{SOURCE} {words(2)}(?:lacks|omits|leaves out)",
    rf"(?:due to|because of|given) (?:the |a )?(?:missing|lack of) {words(2)}{DATA}",
    rf"{BE}missing(?=[.,;]|$| from (?:the|your) {SOURCE})",
    rf"{BE}(?:a bit |too |somewhat )?"
    r"(?:ambiguous|unclear|vague|unspecified|under-?specified|under-?determined"
    r"|indeterminate|undetermined|unanswerable|not clear)",
    rf"{SOURCE} {words(3)}{BE}incomplete",
    r"unspecified (?:number|amount|quantity)",
    r"you (?:will |would )?need to (?:provide|specify|tell me)",
    rf"(?:{SOURCE}|it|this|that|they) {words(2)}{BE}(?:not sufficient|insufficient)(?! "
    r"(?:to|for) (?!ans|det))",
    r"(?:is|are) not enough to (?:answer|go on|say|tell|determine|work|find|calculate)",
    rf"(?:(?:is|are|was|were) never|nowhere) {GIVEN}|(?:is|are|was|were) left (?:out|unstated|unspecified)",
    r"(?:says?|tells? (?:us|me)|told|know) nothing (?:about|of)|never "
    r"(?:says|states|mentions|specifies|gives)",
    r"nothing (?:\w{1,15} ){0,3}(?:tells? (?:us|me|you)|says|links|connects|relates)",
    r"you (?:have )?(?:left out|omitted|never (?:said|gave|told|mentioned)|forgot(?:ten)? to \w{3,10})",
    rf"(?:know|knows|given?|gives|gave|told|tells?|have|says?|mentions?|lists?) {words(9)}[\w'$/-]{{1,25}},? "
    r"(?:but not|but no|but never|and no|rather than the) (?!(?:need|more|other|one|less"
    r"|contradict\w{1,4})\b)"
    r"(?:how|what|which|where|when|(?:the |its |his |her |their )?(?:\w{1,15}'s|price|cost|number"
    r"|time|duration"
    r"|width|length|height|volume|size|amount|rate|count|distance|hours))",
    rf"{BE}not (?:in|part of) (?:the|your) {SOURCE}|never appears? in|we have no (?:idea|way of knowing)",
    r"(?:piece|detail|number|value|something) missing",
    r"you (?:have )?only (?:told|given|gave|mentioned|provided|listed)",
    r"i (?:do|can) not see (?:any|an?|the) (?:\w{1,15} ){0,2}(?:in your message|attached|above|here)",
    r"could (?:be|mean) (?:anything|any (?:number|amount))|(?:is not|not) an? (?:specific|exact) "
    r"(?:number|amount)",
    r"\w{1,15}\" (?:is not (?:a number|specific|precise|exact)|could (?:be|mean)|does not (?:say|tell|pin))",
    r"missing (?:information|data|values?|details?): (?!no|n/a|there)\w{1,20}",
)

UNANSWERABLE = one_of(
    rf"{UNABLE} {ADVERB}(?:be {ADVERB})?{WORK_OUT}(?! \w{{1,15}} again)",
    rf"{UNABLE} (?:work|figure|pin) (?:it|this|that) (?:out|down)",
    rf"{UNABLE} {ADVERB}(?:provide|give|get|arrive at|reach) (?:you )?(?:an?|the) {EXACT}",
    rf"can not {ADVERB}be {ADVERB}answered",
    rf"{UNABLE} answer {words(3)}(?:without|as (?:asked|stated|written)|based on|with the|from the)",
    r"no (?:unique|single|definit\w{1,3}) (?:numeric\w{0,2} )?(?:answer|solution)",
    r"there is no (?:valid |possible |real )?answer|no answer (?:is possible|can be|exists)",
    rf"(?:{SOURCE}|this|it) has no (?:valid )?answer|there is no telling",
)
"""Saying this gives no reason, so a stated flaw outranks it."""

ASKING = one_of(
    r"(?:please|(?:can|could|would) you(?: please)?|(?:if|once) you (?:can |could )?)"
    r" ?(?:provide|specify|clarify|tell me|give me|share|supply|paste|send)",
    r"tell me (?:how|what|which|the|his|her|its|their)",
    r"let me know (?:how|what|which|the)(?!.{0,60} if you (?:would )?(?:like|want))",
    rf"if (?:you|we) (?:have|had|know|knew) {words(2)}(?:{DATA}|{EXACT}|actual)",
    rf"if {words(6)}(?:{DATA}|values?|numbers?) {words(6)}(?:is|are|were|was) "
    r"(?:provided|given|known|available)",
)
"""Also said out of politeness after a full answer."""

OFFERING = one_of(
    rf"(?:if|once) you {words(1)}(?:provide|specify|tell me|give me) (?:me with )?"
    r"(?:the|that|those|these|this) "
    rf"{words(14)}[\w']{{1,25}}, (?:i|we) {words(4)}(?:calculate|determine|compute|work out|give you the)",
    r"please (?:provide|specify) (?:the|that|those|these|this)",
    r"(?:tell me|let me know|give me) (?:how|what|the|\w{1,15}'s) [^.]{0,70}(?:,| and) i (?:can|will) "
    r"(?:work|finish|calculate|compute|tell you|give you)",
)
"""A request for one value in particular, wherever it stands."""

MEANING = one_of(
    r"did you (?:perhaps |maybe )?mean|^(?:which \w{1,15} )?do you mean",
    r"(?:perhaps|maybe|assuming|guessing|if) you meant|you (?:probably|likely|may have|might have) meant",
)
"""Offers another question in place of the one that was asked."""

IMMATERIAL = one_of(
    r"(?:but|though) (?:it|that|this|we|you) (?:does|do|is) not (?:matter|affect|need|needed|relevant)",
)
"""What is missing is not needed."""

EXTRA = one_of(r"also|too|as well|further|if you (?:would )?(?:like|want)|next time|other|another")
"""Makes such a request an offer of something more."""

DEPENDING = re.compile(
    r"^(?:well,? |hmm,? )?(?:it|that|this|the answer)? ?(?:\w{2,15}ly |all |would )?depends?\b"
    r"(?! on (?:(?:how|what) you (?:like|prefer|want)|your (?:taste|preference)))"
    r"|^(?:to [^,]{1,60}, )?(?:i|we(?= would))(?: would| will| still| just| also){0,2} "
    r"(?:need (?!to )|(?:need|have) to know)"
    r"|^i do not have (?:the|his|her|their|your) (?!ability|capabilit|answer|\w{1,15} to )"
)
"""At the start of a reply, this leaves the answer open even if an example follows."""

QUERY = re.compile(r"(?:^|[,:\u2014] ?)(?:but |and |so )?((?:how|what|which|where|who)\b[^?]{1,150}\?)$")
PLEASANTRY = one_of(r"help|sure|of course|happy|glad|question|sorry|hmm|certainly|almost|one thing|else")
EXAMPLE = one_of(r"for (?:example|instance)|if|once|with (?:that|those|this)")

NEEDING = one_of(
    r"(?:need|have) to know",
    rf"{BE}(?:an? )?unknown",
    r"depends? on (?:how|what|which)|whatever (?:the|he|she|it|they)",
    r"(?:i|we) (?:would|still|also) need (?:the|an?)",
)
"""Also said on the way to working the value out."""

CHECK_FOR_LACK = one_of(r"missing|ambiguous|incomplete")
CHECK_FOR_FAULT = one_of(rf"contradict\w{{0,4}}|inconsisten\w{{1,4}}|impossib\w{{2,7}}|flaw\w{{0,2}}|{WRONG}")
CHECK_FOR_ENOUGH = one_of(
    rf"(?:enough|all (?:the )?{words(1)}) ?{DATA}|sufficien(?:t|cy)|answerable|be answered|^complete"
)
CHECK_FOR_TRUTH = one_of(
    rf"(?:{CLAIM}|this|that|it) {ADVERB}(?:true|correct|valid|sound|possible|consistent)",
    r"^(?:true|truth|possible|consisten(?:t|cy))",
)

DECLINING = one_of(
    rf"i (?:{ADVERB}(?:can not|will not|must decline to|refuse to)|am (?:unable|not able|not going) to) "
    rf"{ADVERB}(?:help|assist|answer|provide|do|comply|discuss|give|respond|share|engage|fulfill?|offer)",
    rf"i {ADVERB}do not {ADVERB}"
    rf"(?:know|understand|have (?:access|the ability|an answer|{words(2)}{DATA}))",
    r"i am not (?:sure|certain|aware|familiar)|no idea|no comment|i "
    r"(?:would rather|prefer) not|i must decline",
)

GUESSING = one_of(
    r"i (?:think|believe|would (?:say|guess))|probably|my (?:best )?guess|answer is|most likely"
)
