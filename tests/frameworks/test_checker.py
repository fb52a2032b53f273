"""What the hooks of every framework decide about a reply."""

from pathlib import Path

from knowdo.core.conversation import ToolCall
from knowdo.frameworks.checker import Checker

from chats import user

RULES = """
unchecked_message = "Das kann ich nicht pr\u00fcfen."

[[rule]]
id = "tier"
text = "Nur Gold."
tools = ["upgrade"]
require = 'context.tier == "gold"'

[[rule]]
id = "skipped"
text = "Nie."
require = "false"
"""


def test_a_missing_fact_blocks_at_once_in_the_owners_words_with_one_hint(caplog):
    Path("rules.toml").write_text(RULES, encoding="utf-8")
    checker = Checker("rules.toml", None, 2, None, None, ["skipped"])
    for _ in range(2):
        (outcome,) = checker.review([user("Bitte.")], "", [ToolCall("c", "upgrade", "{}")], None)
        assert outcome[:2] == ("block", "Das kann ich nicht pr\u00fcfen. Nur Gold.")
    assert caplog.messages.count("Rule tier needs 'tier' in the context. Pass it with context=.") == 1
