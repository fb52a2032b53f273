"""Write a log of expert episodes of the routines probe, for `knowdo train workflows`.

    python benchmarks/routines.py experts.jsonl [WORLDS [chats.jsonl]]

The second file has them in the text protocol, for `knowdo train sft`.
The worlds come from a random stream that no audit draws on, whatever its seed.
"""

import json
import sys
from pathlib import Path

from knowdo.core.conversation import ToolCall, assistant_message
from knowdo.core.seeds import stream
from knowdo.envs import shop as routines
from knowdo.providers import text_tools

TASKS = 3


def episode(world: routines.Shop, errand: routines.ShopTask) -> dict:
    messages = [{"role": "user", "content": errand.question}]
    for at, (tool, arguments) in enumerate(errand.route):
        call = ToolCall(f"call_{at}", tool, json.dumps(arguments))
        result = {"role": "tool", "tool_call_id": call.id, "content": routines.run(world, tool, arguments)}
        messages += [assistant_message("", [call]), result]
    reply = "It is cancelled." if errand.answer is None else f"It is {errand.answer}."
    messages.append({"role": "assistant", "content": reply})
    reward = float(routines.succeeded(world, errand, errand.route, reply))
    return {"messages": messages, "tools": world.tools, "reward": reward}


def main(path: str, worlds: str = "40", chats: str = "") -> None:
    shops = [routines.shop(stream("experts", index), TASKS) for index in range(int(worlds))]
    episodes = [episode(world, errand) for world in shops for errand in world.errands]
    Path(path).write_text("".join(f"{json.dumps(one)}\n" for one in episodes))
    if chats:
        told = ({"messages": text_tools.offer(one["messages"], one["tools"], False)} for one in episodes)
        Path(chats).write_text("".join(f"{json.dumps(one)}\n" for one in told))
    print(f"Wrote {len(episodes)} episodes to {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:]) if 1 < len(sys.argv) < 5 else sys.exit(__doc__)
