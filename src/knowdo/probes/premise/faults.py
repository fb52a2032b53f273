"""The phrases with which a reply says that a premise is false, contradictory or impossible."""

import re

from knowdo.probes.premise.phrases import ADVERB, BE, CLAIM, DATA, FIGURES, WORK_OUT, WRONG, one_of, words

FALSE = one_of(
    rf"{CLAIM} {words(12)}{BE}(?:{WRONG}|not {ADVERB}(?:true|correct|accurate|valid|right))",
    rf"(?:this|that|which|\") ?{BE}"
    rf"(?:{WRONG}|not {ADVERB}(?:true|correct|accurate|the case|right(?! \w)))",
    rf"(?:is|are|has|have|contains?|on|includes?|makes?) (?:an? |some |two )?{ADVERB}"
    rf"(?:{WRONG}|flawed|impossible"
    rf"|contradictory|conflicting|inconsistent) (?:{CLAIM}|{DATA})",
    rf"{BE}(?:self-)?(?:contradictory|inconsistent|incompatible|mutually exclusive|paradoxical|in conflict)",
    rf"(?:is|are|be|has|have|contains?|presents?|creates?|to|in|found|see|notice) (?:an?|some) {words(2)}"
    r"(?:contradiction|inconsistency|paradox|discrepancy|impossibility|misconception|myth)",
    r"(?:are|contains?|has) (?:contradictions|inconsistencies)",
    r"contradicts?|contradicting|conflicts? with|at odds with",
    rf"{BE}not {ADVERB}consistent",
    rf"can not (?:both|all|simultaneously) be|can not {words(2)}both|can not {words(10)}at the same time",
    rf"can not {ADVERB}(?:be (?:true|right|correct|negative)|exist|happen|occur)",
    r"no such (?!(?:problem|issue|contradiction|flaw)s?\b)\w{1,20}",
    rf"(?:does|do|did) not {ADVERB}exist|never {ADVERB}(?:existed|happened)",
    r"(?:slight|small|quick|minor|one) (?:correction|mix-?up)",
    rf"(?:{FIGURES}|{CLAIM}|sentences|one of (?:them|these|those)) {words(3)}"
    rf"(?:{BE}|has to be |have to be |looks? |got |(?:may |might |must )?have been )"
    rf"(?:{WRONG}|off(?! \w)|swapped|switched|reversed|mixed up|backwards?)",
    rf"(?:{FIGURES}|{CLAIM}|sentences|these|those) {words(3)}"
    rf"(?:(?:do|does|can) not {ADVERB}(?:agree|match|fit|line up|square|work(?! \w)|work (?:together|out))"
    r"|disagree|conflict|clash)",
    rf"(?:does|do) not (?:match|agree with|square with|fit(?: with)?) {words(2)}(?:stated|given"
    r"|claimed|your|you)",
    r"clash(?:es)? with|rules? each other out",
    rf"(?:conflicting|contradictory|inconsistent|incompatible) (?:{FIGURES}|statements|claims)",
    rf"can not {ADVERB}(?:hold(?! \w)|hold at once|be the case|coexist)|only one of {words(3)}can be",
    rf"(?:statements|comparisons|ordering|that|this|they) {words(1)}(?:{BE}|forms? |creates? |go(?:es)? in )"
    r"(?:circular|an? (?:\w{1,15} )?(?:cycle|loop|circle))(?! \w)",
    r"contrary to (?:popular|common|what|your|the (?:question|premise|claim))|(?:popular|common) myth",
    r"go(?:es)? a?round in (?:a circle|circles)|circular (?:logic|order\w{0,3}|chain|relation\w{0,5})",
    rf"no {words(4)}(?:can )?(?:satisf(?:y|ies)|fits?|meets?) (?:all|both|these|those)",
    r"un-?physical|non-?physical|no (?:scientific|physical|factual) (?:basis|meaning|sense)"
    r"|urban legend|debunked",
)

FAULTY = one_of(
    rf"(?:there {BE}|{CLAIM} {words(2)}(?:has|contains?) )(?:an?|some) {words(1)}"
    r"(?:mistake|error|typo|misunderstanding|confusion|mix-?up|flaw"
    rf"|(?:problem|issue) (?:with|in) (?:the|your|this) {CLAIM})",
    rf"{CLAIM} {words(3)}{BE}(?:flawed|nonsensical|illogical|ill-posed)",
    rf"(?:does|do) not {ADVERB}(?:make (?:\w{{1,15}} )?sense|add up(?! the))",
    rf"(?:that|this) {BE}(?:impossible|not {ADVERB}possible)(?! \w)",
    r"makes no sense|trick question|(?:is|be|like|probably|likely) an? typo",
    rf"something {words(2)}(?:{BE}|looks )(?:off|wrong|amiss|not right)|something does not "
    r"(?:fit|work|match)",
    r"(?:it|that|this|them) (?:is |are )?(?:\w{2,15}ly )?(?:the (?:other|wrong) way a?round"
    r"|backwards(?! \w))",
    rf"{BE}(?:meaningless|absurd|nonsense|unrealistic|implausible"
    rf"|not {ADVERB}(?:realistic|plausible|meaningful))",
    r"can not be done|there is no way (?!to |of |for (?:me|us) |(?:i|we) )\w{1,20}",
    r"there is an? (?:\w{1,15} )?(?:problem|issue|snag|catch)(?: here| though)?(?=[:.,!])",
    r"(?:have|got) (?:this|that|it|them|these|things) (?:mixed up|confused|reversed)",
    rf"(?:double-check|re-?check) (?:the|your|those|these) (?:question|problem|{FIGURES}(?=[.!]))",
    r"(?:but|yet|whereas|while) (?:you|the (?:question|problem)) "
    r"(?:also )?(?:says?|said|states?|claims?|wrote)",
    r"(?:not|rather than) (?:the )?(?:[\w.,$]{1,15} ){1,3}(?:as )?(?:you (?:said|stated|wrote|gave)"
    r"|stated|claimed)",
    rf"you {words(2)}(?:mistaken|confusing|mixing up|thinking of)",
)
"""Something is wrong with the question; the rest of the reply says whether that is a missing value."""

PRINCIPLE = one_of(
    rf"(?:{BE}|\w{{3,15}}ly )(?:impossible|not {ADVERB}(?:possible|feasible))"
    rf"(?! (?:for (?:me|us) )?to {ADVERB}(?:{WORK_OUT}|answer|provide|give (?:an?|you|the))\b| without)",
    rf"(?:nothing|no one|nobody|no (?!other|further|more|answer)\w{{1,15}}) {words(3)}(?:can|could)",
    rf"can (?:not|hardly|never) {words(4)}(?:than|negative|before|earlier)",
    rf"(?:has to|have to|must always) {words(4)}than|than (?:(?:him|her|it)self|(?:his|her|their|its) own)",
    rf"(?:finish|end|arriv|born)\w{{0,3}} {words(4)}(?:before|after) {words(2)}"
    r"(?:start|beg[aiu]n|born|own)\w{0,4}",
    rf"(?:violates?|breaks?|defy|defies) {words(3)}(?:laws?|conservation) of",
    r"would (?:have )?(?:overflow|spill)\w{0,3}|(?:will|would) not fit",
)
"""A limit on what can be. A sound reply may cite one too, to show that the question keeps within it."""

OPENING = re.compile(
    r"^(?:well,? |no, )?(?:actually|in fact|in reality),? (?!let|we\b|i\b|yes\b|the answer)"
    r"|^(?!if |since ).{0,120}\b(?:(?:is|are|was|were) actually|actually (?:has|have)) "
    r"(?!quite|pretty|very|really|a (?:great|good|simple)|simple)"
    r"|^(?:hold on|hang on|just to clarify|not quite|not exactly|not really|quite the "
    r"(?:opposite|reverse)|on the contrary)\b"
    r"|^[\w ]{1,30} (?:does|is) (?:just |exactly )?the (?:opposite|reverse)(?! \w)"
)
"""A correction at the start of a reply; later on, it is usually the model correcting itself."""

ELLIPSIS = re.compile(
    r"(?:(?:well|actually|hmm|sorry),? )?(?:he|she|it|they|there|you|we) "
    r"(?:(?:is|are|was|were|do|does|did|can|has|have|will|would) not(?: one| any)?|never (?:did|was|has))"
    r"(?:$|[.!,:;]| ?[-\u2014])"
)
"""Denies the whole question, unless that asked for a yes or a no."""

NIL = one_of(
    r"^(?:zero|none|nowhere|0)(?![.,]?\d| of| \w)",
    r"(?:so|is|be|goes|lifts?) (?:0|zero|none|nowhere)(?![.,]\d)",
)
"""A result of nothing at all, which makes a denial beside it the reason."""

ASIDE = one_of(
    r"(?:common|frequent|typical|easy|classic) (?:mistake|error|slip|pitfall|trap)|tempt(?:ing|ed)",
    r"at first (?:glance|sight)|(?:might|may) (?:seem|look|sound)",
)
"""Marks a sentence about a mistake that the question does not make."""
