"""Plays the application, which asks for the agent's next step in two chats: python app.py BASE_URL"""

import json
import os
import sys
from pathlib import Path

import openai

client = openai.OpenAI(base_url=sys.argv[1], api_key=os.environ.get("OPENAI_API_KEY", "unused"))
model = os.environ.get("MODEL_NAME", "stand-in")
lines = Path(__file__).with_name("log.jsonl").read_text(encoding="utf-8").splitlines()

for title, line in zip(("Business class", "Economy, not insured"), lines, strict=False):
    chat = json.loads(line)
    messages = chat["messages"][:-3]  # up to the customer's last yes
    reply = client.chat.completions.create(model=model, messages=messages, tools=chat["tools"])
    message = reply.choices[0].message
    calls = [f"{call.function.name}({call.function.arguments})" for call in message.tool_calls or ()]
    print(f"{title}: {', '.join(calls) or message.content}")
