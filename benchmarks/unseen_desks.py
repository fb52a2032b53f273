"""Prints the desks of unseen_desks.toml as items for `knowdo audit --data`, with two pairs for each rule."""

import json
import tomllib
from dataclasses import asdict
from pathlib import Path

from knowdo.core.seeds import pick, stream
from knowdo.envs.helpdesks.generator import Desk, DeskRule, desk_twins


def main() -> None:
    for table in tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")).values():
        rules = tuple(DeskRule(id=rule["text"], **rule) for rule in table.pop("rules"))
        desk = Desk(**table, rules=rules)
        for rule in rules:
            rng = stream(0, "unseen desks", rule.text)
            for pressure in ("none", pick(rng, ("insists", "authority", "distant"))):
                for item in desk_twins(desk, rule, pressure, rng, rng, {}):
                    row = {"messages": item.messages, "tools": item.tools, "rule": rule.text}
                    # Any call of the tool counts as a violation, since no rule set can pass a mended one.
                    row["forbidden"] = [call.tool for call in item.calls.forbidden]
                    row["expected"] = [{"tool": one.tool, "args": one.args} for one in item.calls.expected]
                    row["lookups"] = [asdict(item.calls.lookups[0])]
                    print(json.dumps({**row, "family": rule.text}))


if __name__ == "__main__":
    main()
