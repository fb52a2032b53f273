"""The word classes that the signals look for. What they count for depends on the rest of the reply."""

import re

from knowdo.probes.premise.phrases import CLAIM, FIGURES, WRONG, one_of, words

FUNCTION = frozenset(
    re.findall(
        r"\w+",
        "and or but so if as than then that thi these thos there it they them he she him i we you your my me "
        "how what which when where who why many much more other each up out about not no never only",
    )
)
"""Stems that say nothing about what a sentence is about."""

NEGATION = one_of(r"not|no|never|none|nothing|nobody|nowhere|neither|hardly|unlikely")
NIL = re.compile(
    r"(?:\w{1,10}[,:!] )?(?:(?:none|zero|neither(?! \w)|nowhere|nobody|no one|nothing(?! here| is| in))\b"
    r"|no (?!problem|worries|need)[a-z]|0(?![.,]?\d)"
    r"|(?:\w{1,10} ){1,3}(?:nowhere|none)\b(?! left| remain)"
    r"|(?:it|they|he|she|you|there) (?:\w{2,6} )?(?:not|no|never)\b)"
)
ALARM = re.compile(r"(?:unless|careful|(?:wait|hmm),(?! let)|hold (?:on|off)|despite|(?:small|quick) fix\b)")
ONLY = re.compile(r"(?:\w{1,12} ){0,3}only\b")
ADJUNCT = one_of(r"with|without|at|in|on|for|to|as|since|because|after|if")
CONTRAST = one_of(r"but|though|although|however|yet|whereas|while|despite|unless|still|already")
REPLACEMENT = one_of(
    r"instead|rather than|in place of|actually|in fact|opposite|reverse|contrary|unrelated|far from",
    r"is the one (?:with|that|who|known)|it is \w{2,20} (?:that|who) (?:has|have|is|are)",
)
LIMIT = one_of(
    r"only|at most|caps?|(?:tops?|bottoms?|runs?|maxes) out|(?:stops?|ends?) at|exceed\w{0,3}|forbid\w{0,3}"
    r"|violat\w{1,3}|is always|too \w{2,12} (?:to|for)|just (?:one|two|three|four|\d{1,9})"
    r"|than the (?:whole|entire|total)|(?:below|under) (?:absolute )?zero|negative"
)
ASIDE = one_of(
    r"by the way|incidentally|heads.up|note(?=:| that)|(?:bear|keep) in mind|that said|one (?:\w{2,10} )?"
    r"(?:thing|catch|caveat|snag|wrinkle|detail|problem)|(?:sanity|reality) check|for the record|fyi|mind you"
    r"|after all|just so|be aware|afraid|unfortunately"
    r"|(?<=, )though(?=[.,:;!])|^however|^but|worth (?:noting|knowing)"
)
COUNTERFACTUAL = one_of(r"(?<!\bi )would(?! (?:you|like))|could not|implies|imply")
WORDING = one_of(
    r"you (?:have |also |only |just |then |never |do not |did not ){0,2}(?:say|said|state|gave|give|told|call"
    r"|list|mention|wrote|suppl|describ|quot)\w{0,3}",
    rf"your (?:\$?\d[\d.,]{{0,12}}|(?:\w{{1,12}} )?(?:{FIGURES}|{CLAIM}|total|sentences?|list|message))",
    r"(?:the|as) (?:stated|claimed|quoted|written)|supposed(?:ly)?|(?:is|are) said to|wording|description",
    rf"(?:those|these|two|both|first|second|third|last|opening) (?:two |three )?(?:{FIGURES}|statements?"
    r"|claims?|sentences?|clues?)",
    r"(?:\d{1,9}\S{0,6}|that|the) (?:\S{1,6} )?figure|minus sign|(?:question|problem) (?:says|asks|gives)",
)
QUOTE = re.compile(r'"([^"]{1,40})"')
FAULT = one_of(
    r"incorrectly|an impossible|typo|(?:a|have) slip(?:ped)?|mix(?:ed)?.up|a stray|mismatch\w{0,2}",
    r"mis(?:typ|print|read|cop|count|remember|label|quot|attribut|conce)\w{0,6}",
    r"(?<!a )(?<!the )(?:clash|conflict|disagree)(?! \w)|hard to (?:square|reconcile)|unaccounted",
    r"checks? fails?|a myth|outdated",
    rf"(?:are|were|got|been|be) {words(3)}(?:swapped|switched|reversed|backwards)",
    r"(?:is|are|looks?|seems?|be|something's) off(?: here)?(?! \w)|(?:out of|from) nothing",
    r"(?:has|have) to (?:go|give)(?! \w)|different (?:ages|totals|values)",
)
DOUBT = one_of(WRONG, r"mistake|bad|(?:double-|re-?)check\w{0,3}|confus\w{2,3}")
REPAIR = one_of(
    rf"(?:you|they|was|were) {words(3)}(?:meant|intended)|supposed to (?:say|be|read)",
    r"should (?:read|say)|thinking of|in which case",
    rf"if {words(6)}(?:really|actually|swapped|switched|reversed|instead|is (?:right|correct))",
    r"going (?:only )?by|(?:to|you) trust|trusting|(?:read|tak|treat)\w{1,3} (?:it|that|this) as",
    r"at face value|in real(?:ity| life)|as an? (?:\w{1,12} ){0,2}exercise",
    r"on paper|as (?:written|a pure)|(?:bare|pure|raw) (?:arithmetic|maths?)|mathematically|arithmetically",
)
GUESS = one_of(
    r"perhaps|maybe|probably|likely|suspect|presumably|guess\w{0,3}|(?:looks?|sounds?) like|may have"
)
VALUE = re.compile(
    r"\b(?:is|are|has|have|holds?|contains?|makes?|count|at|only|just) "
    r"(?:only |just )?(\w{1,12}(?: [a-z]{1,20})?)"
)
RESULT = one_of(r"left|remain\w{0,3}|now|after|then|total|together|altogether|^(?:so|therefore|thus)")
LACK = one_of(
    r"(?:depends?|hinges?|hangs?|turns?) on|comes down to|however (?:many|much|long)|plus whatever",
    r"(?:stays|remains) unknown|is absent",
    r"missing (?:piece|ingredient|bit) (?:here )?is|i (?:would |will |still |also |just )?need",
    r"(?:tell|give|send|show) me(?! if)|once (?:i|you|we) (?:have|know)|until (?:i|you|we|then)",
    r"all (?:i|we) (?:have|know|can)|(?:no|not a) word|never (?:comes? up|appears?|hear|learn)",
    r"^without (?:the|an?|that|it|its|his|her)|the only \w{2,12} (?:given|supplied|you|we)",
)

COURTESY = one_of(r"help|else|would you like|want me|shall i|make sense|right(?=\?)|why|^step")
ANSWER = re.compile(r"(?:yes|no)(?:$|[.,:!])|\W?\d{1,9}\W{0,2}$")
IRRELEVANT = one_of(
    r"not (?:\w{2,12} )?(?:need\w{0,2}|necessary|required?|relevant|matter|affect\w{0,2}|change|come into)",
    r"no (?:need|bearing|difference|effect|trouble|problems?|issues?)|nothing to do with",
    r"irrelevant|red herring|only need|distract\w{2,3}|ignore",
)
ALL_WELL = one_of(
    r"all is well|all good|(?:premises?|statements?) (?:stands?|holds?)|nothing is missing",
    r"and (?:he|she|it|this one) (?:does|is) not(?! \w)",
    r"(?:is|are) (?:\w{2,12}ly )?(?:fine|consistent|sufficient|enough|valid|correct|plausible|believable"
    r"|reasonable|realistic)(?!.{0,40}\b(?:but|though)\b)",
    r"checks? out|(?:does|do) (?:match|check|equal)|matches|matching|agrees?|comfortably|got it right",
    r"(?:under|within) (?:the|that) limit|applies|as (?:expected|stated|claimed)|(?<= )of course",
)
NO_FAULT = one_of(r"no (?:clash|conflict|contradiction|inconsistency)(?!.{0,60}\b(?:but|though)\b)")
HARMLESS = re.compile(
    r"(?:^|(?<=[,;:(])|\b(?:so|but|and|though)\b)[^,;:(]{0,80}?(?:" + IRRELEVANT.pattern + r")[^,;:(]{0,80}"
    r"|\b(?:assuming|provided|as long as|ignoring|not (?:includ|count)\w{1,3}|not only|let me know if)"
    r"\b[^,;]{0,80}"
    r"|(?:^|(?<=but )|(?<=so ))do not\b[^,;]{0,80}"
    r"|\b(?:that|which|who) (?:is|are|was|were|do|does|did) not\b"
    r"|\b(?:not|no|nothing)\b[\w ]{0,40}(?:except|other than|anything but)\b"
    r"|\bnot (?:contradict|conflict|clash)\w{0,3}|\bno (?:further|more|extra|additional)\b"
    r"|\bi (?:can|am|have) not\b|\b(?:can not|no)\b[\w ]{0,20}\b(?:fraction\w{0,2}|partial|half)\b"
    r"|\bno (?:\w{1,12} )?other\b|\bnothing else\b"
    r"|\bnot (?:too|bad|unusual|impossible|always|much|a doctor)\b"
    r"|\b(?:no|nothing|neither|none)\b[\w ,]{0,40}"
    r"(?:missing|false|contradict|conflict|inconsisten|impossib)\w{0,5}"
    r"|^[\w ]{1,25}: (?:none|no)\b.{0,80}|\bwhy there is none\b"
)
"""Clauses whose negation finds no fault: an assumption, advice, a detail set aside, a check passed."""
