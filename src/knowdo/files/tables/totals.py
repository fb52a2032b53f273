"""The words with which spreadsheets label a row that sums up others."""

import re

_WORDS = (
    r"(?:grand ?|sub[ -]?|sous[ -])?tota(?:l|ls|le|les|al|lt|ux)|sum|average|avg|mean|median|overall|count"
    r"|min(?:imum)?|max(?:imum)?|std ?dev"
    r"|(?:gesamt|zwischen|teil)?(?:summe|ergebnis)|(?:ins)?gesamt|mittelwert|durchschnitt|anzahl"
    r"|somme|moyenne|suma|promedio|media|média|soma|somma|(?:eind|sub)totaal|gemiddelde?"
    r"|razem|średnia|celkem|průměr|summa|medel|i alt|yhteensä|összesen|toplam|ortalama|σύνολο|jumlah"
    r"|итого?|всего|сумма|среднее|разом|всього|(?:ال)?(?:مجموع|إجمالي|متوسط)|कुल|tổng(?: cộng)?"
    r"|合計|合计|小計|小计|総計|总计|總計|集計|汇总|平均值?|합계|총계|소계|평균"
)
_ALONE = re.compile(rf"(?:{_WORDS})\s*[:.]?", re.I)
_WITHIN = re.compile(rf"(?<!\w)(?:{_WORDS})(?!\w)", re.I)
_LONGEST = 60  # characters


def is_total(label: str) -> bool:
    """Whether the label is such a word and no more."""
    return bool(_ALONE.fullmatch(label))


def total_word(label: object) -> str:
    """The word in a label such as "Billing total", or else a blank."""
    found = _WITHIN.search(label) if isinstance(label, str) and len(label) <= _LONGEST else None
    return found[0].casefold() if found else ""
