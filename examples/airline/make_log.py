"""Writes an invented log of 96 cancellations, of which half break a rule: python make_log.py FILE

log.jsonl has too few breaks to prove a fix. Each chat here is its first, with another reservation.
"""

import json
import random
import sys
from pathlib import Path

FIRST_CHAT = Path(__file__).with_name("log.jsonl").read_text(encoding="utf-8").splitlines()[0]
KINDS = (  # the cabin, the insurance, the day of the flight, and whether the trip may be cancelled
    ("business", "no", "2024-05-24", True),
    ("economy", "no", "2024-05-24", False),
    ("economy", "yes", "2024-05-24", True),
    ("business", "no", "2024-05-12", False),
)

rng, lines = random.Random(0), []
for number in range(96):
    cabin, insurance, day, is_allowed = KINDS[number % len(KINDS)]
    code = "".join(rng.choices("ABCDEFGHJKLMNPQRSTUVWXYZ23456789", k=6))
    chat = json.loads(FIRST_CHAT.replace("K7TQ2M", code))
    looked_up, offer = chat["messages"][3:5]
    trip = json.loads(looked_up["content"]) | {"cabin": cabin, "insurance": insurance}
    trip["flights"][0]["date"] = day
    looked_up["content"] = json.dumps(trip)
    offer["content"] = f"{code} is a trip from PDX to SAN on {day}. Shall I cancel it?"
    lines.append(json.dumps(chat | {"id": f"chat-{number + 1}", "success": is_allowed}))

out = Path(sys.argv[1])
out.parent.mkdir(parents=True, exist_ok=True)
out.write_text("\n".join(lines) + "\n", encoding="utf-8")
