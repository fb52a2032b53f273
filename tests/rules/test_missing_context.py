"""Telling a fact that the application did not pass from one that the agent can supply."""

from knowdo.rules.file import read_rules

from chats import calls, user

RULES = {
    "same-name": "require = 'args.limit <= context.account.limit'",
    "optional": "require = '(!has(context.limit) || context.limit > 0) && args.limit > 0'",
    "by-argument": "require = 'context.tiers[args.tier] > 0'",
    "python": 'check = "checks.py:limit"',
    "python-by-argument": 'check = "checks.py:tier"',
}
CHECKS = """
def limit(conversation, call):
    return conversation.context["account"]["limit"] > 0
def tier(conversation, call):
    return conversation.context["tiers"][call.args["tier"]] > 0
"""


def test_only_a_field_that_the_rule_names_in_the_context_is_the_applications_to_send(tmp_path):
    (tmp_path / "checks.py").write_text(CHECKS)
    text = "".join(f'[[rule]]\nid = "{n}"\ntext = "No."\ntools = ["pay"]\n{c}\n' for n, c in RULES.items())
    (tmp_path / "rules.toml").write_text(text)
    rules = read_rules(tmp_path / "rules.toml").rules

    def lacking(arguments, context):
        checks = rules.check([user("Pay."), calls(("pay", arguments))], context=context)
        return [check.missing and ":".join(check.missing[:2]) for check in checks]

    given = {"limit": 1, "tier": "gold"}
    assert lacking(given, {}) == [
        "context:account",
        None,
        "context:tiers",
        "context:account",
        "context:tiers",
    ]
    empty = {"account": {}, "tiers": {}}
    assert lacking(given, empty) == ["context:limit", None, "field:gold", "context:limit", "field:gold"]
    whole = {"account": {"limit": 5}, "tiers": {"gold": 1}}
    assert lacking({}, whole) == ["field:limit", "field:limit", "field:tier", None, "field:tier"]
