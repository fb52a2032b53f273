// Draws one transcript: its messages, each call with its result, and its findings where they occur.

const ROLES = { system: "System prompt", developer: "System prompt", user: "User", assistant: "Agent", remedy: "Remedy" };

/**
 * The nodes of the reader. `view` has the `transcript` (or null), the `thread` to show, the episode's
 * `entries`, the searched `words`, `whyMissing`, and the functions `linkTo(changes)` and `onMark(entry, mark)`.
 */
function drawTranscript(view) {
  const { transcript, entries } = view;
  const thread = transcript?.threads.find(({ name }) => name === view.thread) ?? transcript?.threads[0];
  const held = new Set(thread?.messages.map((message) => message.index));
  const own = entries.filter((entry) => !thread || entry.message === undefined || (entry.thread ?? "") === thread.name);
  const loose = own.filter((entry) => !held.has(entry.message)).map((entry) => drawEntry(entry, view, true));
  const content = element("div.content");
  if (transcript?.replies) {
    const sides = transcript.replies.map(({ title, about, messages }) =>
      element("section", {}, element("h3", {}, title), element("p.quiet", {}, about), drawMessages(messages, [], view)),
    );
    content.append(...drawMessages(thread.messages, [], view), ...loose, element("div.replies", {}, sides));
  } else if (thread) {
    content.append(...loose, ...drawMessages(thread.messages, own, view));
  } else {
    content.append(...loose, element("p.quiet", {}, view.whyMissing));
  }
  return [drawHeader(view, thread), content];
}

function drawHeader({ entries: [entry], transcript, linkTo }, shown) {
  const threads = transcript?.threads.length > 1 ? transcript.threads : [];
  const tabs = threads.map(({ name }) => {
    const href = linkTo({ episode: entry.episode + 1, thread: name });
    return element("a", { href, "aria-current": name === shown.name ? "true" : undefined }, name || "Main thread");
  });
  const outcome = entry.outcome !== entry.title && entry.outcome;
  const cut = transcript?.left_out && `${counted(transcript.left_out, "message")} left out`;
  const file = entry.place?.replace(/, message \d+$/, "");
  return element(
    "header",
    {},
    element("a.back", { href: linkTo({}) }, "Back to the list"),
    element("h2", {}, entry.name ?? entry.title, element(entry.is_bad ? "span.tag.bad" : "span.tag", {}, outcome)),
    element("p.quiet", {}, [entry.task && `Task ${entry.task}`, cut, file].filter(Boolean).join(" · ")),
    tabs.length > 0 && element("nav.threads", { "aria-label": "Threads" }, tabs),
  );
}

/** The messages in order, except that a result stands under its call. */
function drawMessages(messages, entries, view) {
  const nodes = [];
  let [waiting, next] = [[], 0];
  for (const message of messages) {
    if (message.index > next) nodes.push(element("p.quiet", {}, `${counted(message.index - next, "message")} left out`));
    if (message.index !== null) next = message.index + 1;
    const node = drawMessage(message, entries.filter((entry) => entry.message === message.index), view);
    const at = message.role === "tool" ? waiting.findIndex(({ id }) => id === message.call_id) : -1;
    if (at >= 0) waiting.splice(at, 1)[0].node.append(node);
    else nodes.push(node);
    if (message.role === "assistant") {
      waiting = [...node.querySelectorAll(".call")].map((call, at) => ({ id: message.calls[at].id, node: call }));
    }
  }
  return nodes;
}

function drawMessage(message, entries, view) {
  const { index, role, text, calls = [] } = message;
  const { words } = view;
  const isSystem = ROLES[role] === ROLES.system;
  const isError = message.is_error || message.reads_as_error;
  const folded = (title, inner) => element("details", {}, element("summary", {}, title), inner);
  const drawn = (own) => own.map((entry) => drawEntry(entry, view, false));
  const body = textBlock(text, words, { isCode: role === "tool", mayClamp: !isSystem && !entries.length });
  const href = index !== null && view.linkTo({ episode: view.entries[0].episode + 1, thread: view.thread, message: index + 1 });
  const header = element(
    "header",
    {},
    element(isError ? "b.bad" : "b", {}, role === "tool" ? (isError ? "Error" : "Result") : (ROLES[role] ?? role)),
    element("span", {}, message.note ?? (message.partial && "not shown whole")),
    href && element("a", { href, title: "A link to this message" }, `message ${index + 1}`),
  );
  const drawCall = (call, at) => {
    const own = entries.filter((entry) => entry.call === at);
    return element(
      "div.call",
      {},
      element("p", {}, "Calls ", element("code", {}, highlighted(call.tool, words))),
      textBlock(call.arguments, words, { isCode: true, mayClamp: !own.length || call.arguments.length > 3000 }),
      drawn(own),
    );
  };
  return element(
    `article.message.${role === "tool" || role in ROLES ? role : "user"}`,
    { tabindex: -1, "data-message": index === null ? undefined : index + 1 },
    header,
    message.reasoning && folded("Reasoning", textBlock(message.reasoning, words, { mayClamp: false })),
    isSystem ? folded(counted(text.length, "character"), body) : body,
    drawn(entries.filter((entry) => !calls[entry.call])),
    calls.map(drawCall),
  );
}

/** A finding. One that is `isLoose` stands apart from any message, and so needs its quote and its place. */
function drawEntry(entry, view, isLoose) {
  const shown = (text) => highlighted(text, view.words);
  const quotesCall = entry.call !== undefined && entry.quote?.startsWith(`${entry.tool}(`);
  const facts = entry.facts?.map(([name, value]) =>
    element("div", {}, element("dt", {}, shown(name)), element("dd", {}, shown(value))),
  );
  const isSerious = entry.can_mark ? entry.groups[0] !== "unknown" : entry.is_bad && Boolean(entry.rule);
  return element(
    isSerious ? "section.fault.serious" : "section.fault",
    { tabindex: -1, "data-entry": entry.id },
    element("h3", {}, entry.title, entry.call !== undefined && element("small", {}, ` in ${entry.tool}`)),
    entry.rule_text && element("p.text", {}, shown(entry.rule_text)),
    entry.detail && element("p.text", {}, shown(entry.detail)),
    facts && element("dl.facts", {}, facts),
    entry.quote && (isLoose || !quotesCall) && element("blockquote.text", {}, shown(entry.quote)),
    isLoose && entry.can_mark && element("p.quiet", {}, entry.place),
    entry.can_mark && drawMarks(entry, view),
  );
}

function drawMarks(entry, view) {
  const button = (mark, label) =>
    element(
      "button",
      { type: "button", "data-mark": mark, click: () => view.onMark(entry, mark) },
      label,
      element("kbd", { "aria-hidden": true }, mark[0]),
    );
  // To agree that a rule could not tell is not to say that the call broke it.
  const [lead, yes, no] = entry.groups[0] === "unknown"
    ? ["Did the call break the rule?", "Yes", "No"]
    : ["This finding is", "Right", "Wrong"];
  const row = element("div.marks", {}, lead, button("right", yes), button("wrong", no));
  row.append(element("span", { role: "status" }));
  showMark(row, entry, view);
  return row;
}

/** Show an entry's mark in its row of buttons, and what the export will make of it. */
function showMark(row, entry, { transcript, entries }) {
  const mark = marks.of(entry);
  for (const button of row.querySelectorAll("button")) button.setAttribute("aria-pressed", button.dataset.mark === mark);
  const { why, isForbidden } = mark ? { ...verdictOn(entry, entries), ...situationOf(entry, transcript) } : {};
  const effect = why
    ? `It cannot be exported, because ${why}.`
    : `It is exported as ${isForbidden ? "a forbidden" : "an expected"} call.`;
  const warning = marks.areKept ? "" : " This browser forgets marks when the page closes.";
  row.lastChild.textContent = mark ? effect + warning : "";
}
