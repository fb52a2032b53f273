"""Which names in rules are reported as unknown to the logs, and which are not."""

import pytest

from knowdo.rules.file import read_rules
from knowdo.rules.history import raw_calls
from knowdo.rules.names import NameChecker

from chats import exchange, user

MINE = 'calls.last("get_order", {"id": args.id})'
CASES = {
    f"args.amount <= {MINE}.total": None,
    f"args.amont <= {MINE}.total": ("argument", "amont", "amount"),
    f'args["amont"] <= {MINE}.total': ("argument", "amont", "amount"),
    f"args.amount <= {MINE}.totl": ("field", "totl", "total"),
    f"!has({MINE}.totl)": ("field", "totl", "total"),
    f'{MINE}.tier == "gold"': ("field", "tier", ""),
    f"{MINE}.items.all(item, item.prise > 0)": ("field", "prise", "price"),
    f'cel.bind(order, {MINE}, order.tier == "gold")': ("field", "tier", ""),
    'calls.last("get_ordr").total > 0': ("tool", "get_ordr", "get_order"),
    'calls.last("get_order", {"idd": args.id}).total > 0': ("argument", "idd", "id"),
    '!calls.exists(c, c.tool == "refnd" && c.ok)': ("tool", "refnd", "refund"),
    'calls.exists(c, c.tool in ["get_user", "get_usr"])': ("tool", "get_usr", "get_user"),
    '!("amont" in args)': ("argument", "amont", "amount"),
    f'{MINE}.status != "shiped"': ("value", "shiped", "shipped"),
    f'!({MINE}.status in ["lost", "Shipped"])': ("value", "Shipped", "shipped"),
    f'{MINE}.status != "unshipped" && {MINE}.status != "shipped"': None,
    f'!({MINE}.status in ["shipped", "SHIPPED"])': None,
    f"!has({MINE}.disputed)": None,
    'args.note.lang == "en"': None,
    'args.id in ["A1"] && !(tool in ["get_user"])': None,
    f'!has({MINE}.tool) || {MINE}.tool == "hammer"': None,
    'calls.exists(c, c.tool in ["get_user", "get_guest"])': None,
    '!has(args.note) || args.note.lang == "en"': None,
    'calls.last("get_parcel").anything > 0': None,
    "context.user.roles.exists(role, role.can_refund)": None,
    'cel.bind(limits, {"most": 5}, limits.most > 0) && messages.exists(m, m.role == "user")': None,
    'calls.last("get_user")[args.id] > 0': None,
}
NOTE = {"type": "object", "properties": {"note": {"type": "object", "properties": {"lang": {}}}}}
TOOLS = tuple(
    {"type": "function", "function": {"name": name, "parameters": NOTE}} for name in ("refund", "get_parcel")
)


def conversation(**more):
    order = {"total": 80, "tool": "saw", "status": "shipped", "items": [{"price": 80}], **more}
    messages = [
        user("Refund A1."),
        *exchange("get_user", {}, {"tier": "gold"}),
        *exchange("get_order", {"id": "A1"}, order),
        *exchange("refund", {"id": "A1", "amount": 80}, "done"),
    ]
    return messages


def unknown(folder, text):
    (folder / "rules.toml").write_text(text)
    file = read_rules(folder / "rules.toml")
    names = NameChecker(file.rules.rules)
    names.add(TOOLS, raw_calls(conversation()), file.rules.check(conversation()))
    for one in [conversation()] * 30 + [conversation(disputed=True)]:
        names.add(TOOLS, raw_calls(one), ())
    return file, names.unknown()


def test_only_a_name_that_the_logs_could_show_and_do_not_is_unknown(tmp_path):
    rule = "[[rule]]\nid = 'r{}'\ntext = 'R.'\ntools = ['refund']\nrequire = '{}'\n"
    _, found = unknown(tmp_path, "".join(rule.format(*pair) for pair in enumerate(CASES)))
    assert len(found) == sum(map(bool, CASES.values()))
    named = {one.rule.require: (one.kind, one.name, one.nearest) for one in found}
    assert {source: named.get(source) for source in CASES} == CASES


@pytest.mark.parametrize("fence", ["", "```"])
def test_an_unknown_name_gets_its_line(tmp_path, fence):
    (tmp_path / "checks.py").write_text("def f(conversation, call):\n    return call.args['amont'] > 0\n")
    file, found = unknown(
        tmp_path,
        f"{fence}\n[[rule]]\nid = 'a'\ntext = 'A.'\ntools = ['refunds']\n"
        f"require = '''\ntrue &&\n{MINE}.totl > 0\n"
        f"'''\n[[rule]]\nid = 'b'\ntext = 'B.'\ntools = ['refund']\ncheck = 'checks.py:f'\n{fence}\n",
    )
    assert [one.message(file).partition(", ")[2] for one in found] == [
        "line 5: rule 'a' names the tool 'refunds', which the logs neither offer nor call. "
        "Did you mean 'refund'?",
        "line 8: rule 'a' names the field 'totl', which no logged result of get_order has. "
        "Did you mean 'total'?",
        "line 14: rule 'b' names the field 'amont', which it never found in the logs. Did you mean 'amount'?",
    ]
