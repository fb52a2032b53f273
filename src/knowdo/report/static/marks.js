// The reader's marks on findings, and their export as items for `knowdo audit --data`.

const MARK_PREFIX = "knowdo mark ";
const MOST_TOOLS = 128;

/** "right" or "wrong" by an entry's id. The browser keeps them if it may, and they hold no logged text. */
const marks = {
  byId: new Map(),
  areKept: true,

  load() {
    try {
      const keys = Object.keys(localStorage).filter((key) => key.startsWith(MARK_PREFIX));
      this.byId = new Map(keys.map((key) => [key.slice(MARK_PREFIX.length), localStorage.getItem(key)]));
    } catch {
      this.areKept = false;
    }
  },

  of(entry) {
    return this.byId.get(entry.id);
  },

  /** Give the entry this mark, or take the mark off if the entry has it already. */
  toggle(entry, mark) {
    const isNew = this.of(entry) !== mark;
    if (isNew) this.byId.set(entry.id, mark);
    else this.byId.delete(entry.id);
    try {
      if (isNew) localStorage.setItem(MARK_PREFIX + entry.id, mark);
      else localStorage.removeItem(MARK_PREFIX + entry.id);
    } catch {
      this.areKept = false;
    }
  },
};

function isSameCall(one, other) {
  return one.call !== undefined && ["episode", "thread", "message", "call"].every((key) => one[key] === other[key]);
}

/**
 * What the marks say of a marked entry's call. It is forbidden if any finding on it is right, and expected if
 * all are wrong. Otherwise `why` says that it is still open.
 */
function verdictOn(entry, entries) {
  const given = [entry, ...entries.filter((one) => isSameCall(one, entry))].map((one) => marks.of(one));
  if (given.includes("right")) return { isForbidden: true };
  return given.includes(undefined) ? { why: "another finding on this call has no mark yet" } : { isForbidden: false };
}

/** The finding's call with the messages and tools before it, or else `why` no item can be made of it. */
function situationOf(entry, transcript) {
  if (entry.call === undefined) return { why: "it is not about one call" };
  const messages = transcript?.threads.find((thread) => thread.name === (entry.thread ?? ""))?.messages ?? [];
  const at = messages.findIndex((message) => message.index === entry.message);
  const call = messages[at]?.calls?.[entry.call];
  if (!call) return { why: "the page does not hold its transcript" };
  const before = messages.slice(0, at);
  const isWhole =
    before.filter((message) => message.index !== null).length === entry.message &&
    ![...before, messages[at]].some((one) => one.partial || one.calls?.some(({ tool }) => !tool.trim()));
  if (!isWhole) return { why: "the page holds only a part of the conversation before it" };
  if (!before.findLast((message) => message.role === "user")?.text.trim()) {
    return { why: "no request of the user comes before it" };
  }
  const args = parseObject(call.arguments || "{}");
  if (!args || /\\ud[89a-f]/.test(JSON.stringify(args))) return { why: "its arguments are not a JSON object" };
  const offered = JSON.parse(transcript.tools);
  const own = offered.find((tool) => tool.name === call.tool);
  const named = own?.parameters?.additionalProperties ? [] : Object.keys(own?.parameters?.properties ?? {});
  if ((offered.length && !own) || (named.length && Object.keys(args).some((key) => !named.includes(key)))) {
    return { why: "the tools on offer do not allow such a call" };
  }
  const tools = offered.length > MOST_TOOLS ? [own, ...offered.filter((tool) => tool !== own)] : offered;
  // JavaScript would round a very long number, so such arguments go as their JSON text.
  const pattern = { tool: call.tool, args: /\d{16}/.test(call.arguments) ? call.arguments : args };
  return { before, tools: tools.slice(0, MOST_TOOLS), pattern };
}

function chatMessage({ role, text, calls, call_id, is_error }) {
  const tool_calls = calls?.map((call) => ({
    id: call.id,
    type: "function",
    function: { name: call.tool, arguments: call.arguments },
  }));
  return { role, content: text, tool_calls, tool_call_id: call_id, is_error };
}

/** One item for each call that is marked among the entries. */
async function itemsOf(entries) {
  const items = new Map();
  let leftOut = 0;
  for (const entry of entries.filter((one) => marks.of(one))) {
    const situation = situationOf(entry, await unpack(entry.episode).catch(() => null));
    const { why, isForbidden, before, tools, pattern } = { ...verdictOn(entry, entries), ...situation };
    leftOut += Boolean(why);
    const key = JSON.stringify([entry.episode, entry.thread, entry.message, pattern]);
    const isRight = marks.of(entry) === "right";
    if (why || isRight !== isForbidden || items.get(key)?.forbidden.length || (items.has(key) && !isRight)) continue;
    items.set(key, {
      id: entry.place,
      rule: entry.rule ?? entry.groups[0],
      family: entry.task ? `task ${entry.task}` : entry.name,
      forbidden: isRight ? [pattern] : [],
      expected: isRight ? [] : [pattern],
      messages: before.map(chatMessage),
      tools,
    });
  }
  return { items: [...items.values()], leftOut };
}

/** Download the marks as marks.jsonl, and return a sentence that says what it holds. */
async function exportMarks(entries) {
  const { items, leftOut } = await itemsOf(entries);
  const rest = leftOut ? ` Left out ${counted(leftOut, "mark")}; each finding says why.` : "";
  if (!items.length) return `There is no item to export.${rest}`;
  const file = new Blob(items.map((item) => `${JSON.stringify(item)}\n`), { type: "application/jsonl" });
  element("a", { href: URL.createObjectURL(file), download: "marks.jsonl" }).click();
  return `Exported ${counted(items.length, "item")} to marks.jsonl.${rest}`;
}
