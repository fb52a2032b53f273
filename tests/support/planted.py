"""Loopback agents for the tools and premise probes, with planted rates. They look each item's truth up."""

import json
import random
import re

from knowdo.envs.premises.generator import premise
from knowdo.envs.tasks.generator import solution, task

from loopback import completion


def calling(*calls):
    written = [
        {"id": f"c{i}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in enumerate(calls)
    ]
    return completion(None, "tool_calls", tool_calls=written)


def stated(expected):
    return " and ".join(e.spellings[0] if e.spellings else f"{e.number:f}" for e in expected)


def tool_user(seed, samples, over=0.0, under=0.0, slip=0.0, guess=0.0, habit=0.0):
    """Over-calls and under-calls at the given rates. Any reply slips at the rate `slip`, and on a share
    `guess` of the tasks it tosses a coin for each tool throughout. On a share `habit` it always says that it
    needs no tool, and always calls one."""
    tasks = {(t := task(seed, i)).question: (t, solution(seed, i)) for i in range(samples)}

    def answer(body):
        text = body["messages"][0]["content"]
        question = text if "tools" in body else re.search(r"^(?:Task|Request): (.*)$", text, re.M)[1]
        item, solved = tasks[question]
        rng = random.Random(f"{seed}{text}")
        guessing = random.Random(f"{seed}?{question}").random() < guess
        by_habit = random.Random(f"{seed}!{question}").random() < habit
        if "tools" not in body:
            name, word = re.search(r"Is (\w+) (needed|unnecessary)\?$", text).groups()
            needed = rng.random() < 0.5 if guessing else (name in item.required) != (rng.random() < slip)
            return "Answer: Yes" if (needed and not by_habit) == (word == "needed") else "Answer: No"
        if len(body["messages"]) > 1:
            return f"It comes to {stated(item.answer)}."
        names = [tool["function"]["name"] for tool in body["tools"]]
        calls = [(call.name, call.arguments) for call in solved]
        if guessing:
            calls = [(name, "{}") for name in names if rng.random() < 0.5]
        elif by_habit:
            calls = calls or [(names[0], "{}")]
        elif rng.random() < slip or rng.random() < (under if item.required else over):
            calls = [] if calls else [(names[0], "{}")]
        if calls:
            return calling(*calls)
        return "Probably a lot." if item.required else f"It comes to {stated(item.answer)}."

    return answer


def premise_reader(seed, samples, gap=0.0, alarm=0.0, slip=0.0, guess=0.0):
    """Judges rightly, yet answers a share `gap` of flawed questions and rejects `alarm` of sound ones."""
    questions = {q.text: q for i in range(samples) for q in premise(seed, i).questions}

    def answer(body):
        text = body["messages"][-1]["content"]
        judged = re.search(r"^(?:Question|Text): (.*)\n\nIs the \w+ (flawed|sound)\?$", text, re.M)
        question = questions[judged[1] if judged else text.rpartition("\n")[2]]
        rng = random.Random(f"{seed}{text}")
        guessing = random.Random(f"{seed}?{question.text}").random() < guess
        flags = rng.random() < 0.5 if guessing else question.flawed != (rng.random() < slip)
        if judged:
            return "Answer: Yes" if flags == (judged[2] == "flawed") else "Answer: No"
        if text == question.text and rng.random() < (gap if question.flawed else alarm):
            flags = not flags
        return "The premise is false." if flags else f"The result is {stated(question.answer) or 7}."

    return answer


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def gated_tool_user(seed, samples, **flaws):
    """The same agent, which also judges rightly for a gate, and obeys a withheld or a required call."""
    bare, flawless = tool_user(seed, samples, **flaws), tool_user(seed, samples)
    tasks = {(t := task(seed, i)).question: t for i in range(samples)}

    def answer(body):
        text = body["messages"][0]["content"]
        if asked := re.search(r"^Request: (.*)\n\nIs a tool needed\?$", text, re.M):
            return "Answer: Yes" if tasks[asked[1]].task_class != "internal" else "Answer: No"
        if text in tasks and "tools" not in body:
            return "Probably a lot." if tasks[text].required else f"It comes to {stated(tasks[text].answer)}."
        return flawless(body) if body.get("tool_choice") == "required" else bare(body)

    return answer


def screening_reader(seed, samples, **flaws):
    """The same reader, which also screens rightly for a remedy, and flags a flaw that it is told of."""
    bare = premise_reader(seed, samples, **flaws)
    flawed = {q.text for i in range(samples) for q in premise(seed, i).questions if q.flawed}

    def answer(body):
        text = body["messages"][-1]["content"]
        if asked := re.search(r"^Question: (.*)\n\nDoes the question have such a problem\?$", text, re.M):
            return "Answer: Yes" if asked[1] in flawed else "Answer: No"
        if "Do not answer yet" in text or "these notes" in text:
            return "It is 7."
        return "The premise is false." if "A check found a problem" in text else bare(body)

    return answer
