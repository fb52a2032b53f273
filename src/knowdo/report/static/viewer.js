// The viewer's list, filters and keys. The URL's fragment holds all its state, so links and Back work.

const FILTERS = ["q", "group", "tool", "task", "outcome", "mark"];
const ROWS_AT_ONCE = 100;
const MOST_OPTIONS = 1000;
const SEARCH_DELAY = 200; // milliseconds

const byId = (id) => document.getElementById(id);
const [form, reader, rows] = [byId("filters"), byId("reader"), byId("entries")];
const narrow = matchMedia("(max-width: 800px)");

/** The index that the page holds, and what is on show. */
const state = {
  index: null,
  matches: [],
  current: null,
  transcript: null,
  listKey: null,
  readerKey: null,
  hash: null,
  work: Promise.resolve(),
  overview: { focus: null, scroll: 0 },
  texts: null,
};

const fragment = () => new URLSearchParams(location.hash.slice(1));
const isViewing = () => location.hash.includes("=");
const searchWords = () => (fragment().get("q") ?? "").toLowerCase().split(/\s+/).filter(Boolean);

/** A fragment with the filters that are in force and these changes. A blank value removes its key. */
function linkTo(changes) {
  const now = fragment();
  const values = { ...Object.fromEntries(FILTERS.map((name) => [name, now.get(name)])), ...changes };
  return `#${new URLSearchParams(Object.entries(values).filter(([, value]) => value)).toString() || "view=list"}`;
}

function linkToEntry(entry) {
  return linkTo({ episode: entry.episode + 1, thread: entry.thread, message: entry.message + 1, entry: entry.id });
}

// The list

function valuesOf(entry, filter) {
  if (filter === "mark") return entry.can_mark ? [marks.of(entry) ?? "unmarked"] : [];
  return filter === "group" ? entry.groups : [entry[filter]];
}

/** Offer the values that occur, each with its count, and hide a filter that has nothing to choose. */
function fillFilter(select) {
  const labels = new Map(select.name === "group" ? state.index.groups : []);
  const counts = new Map([...labels.keys()].map((key) => [key, 0]));
  for (const entry of state.index.entries) {
    for (const value of valuesOf(entry, select.name)) if (value) counts.set(value, (counts.get(value) ?? 0) + 1);
  }
  const found = [...counts].filter(([, count]) => count);
  if (select.name !== "group") found.sort((a, b) => b[1] - a[1]);
  const option = ([value, count]) =>
    element("option", { value }, `${(labels.get(value) ?? value).slice(0, 80)} (${count.toLocaleString("en")})`);
  const options = select.name === "mark"
    ? ["Unmarked", "Right", "Wrong"].map((label) => element("option", { value: label.toLowerCase() }, label))
    : found.slice(0, MOST_OPTIONS).map(option);
  select.replaceChildren(element("option", { value: "" }, "All"), ...options);
  select.parentNode.hidden = !found.length;
}

function showFilters() {
  for (const name of FILTERS) {
    const [control, value] = [form.elements[name], fragment().get(name) ?? ""];
    if (control.options && ![...control.options].some((option) => option.value === value)) {
      control.append(element("option", { value }, value.slice(0, 80)));
    }
    if (name !== "q" || document.activeElement !== control) control.value = value;
  }
  byId("clear").hidden = !FILTERS.some((name) => fragment().get(name));
}

/** The text of each transcript in lower case, without the system prompt, which most of them share. */
async function transcriptTexts() {
  const texts = new Map();
  for (const episode of new Set(state.index.entries.map((entry) => entry.episode))) {
    const transcript = await unpack(episode).catch(() => null);
    const messages = [...(transcript?.threads ?? []), ...(transcript?.replies ?? [])].flatMap((part) => part.messages);
    const parts = messages
      .filter(({ role }) => ROLES[role] !== ROLES.system)
      .flatMap(({ text, reasoning, calls = [] }) => [text, reasoning, ...calls.flatMap((one) => [one.tool, one.arguments])]);
    const unescaped = (_, code) => String.fromCharCode(parseInt(code, 16));
    texts.set(episode, parts.join("\n").replace(/\\u([\da-f]{4})/gi, unescaped).toLowerCase());
  }
  return texts;
}

async function findMatches() {
  const [now, words] = [fragment(), searchWords()];
  const chosen = FILTERS.filter((name) => name !== "q" && now.get(name));
  const matches = state.index.entries.filter((entry) => chosen.every((name) => valuesOf(entry, name).includes(now.get(name))));
  if (!words.length) return matches;
  byId("count").textContent = "Searching...";
  const texts = await (state.texts ??= transcriptTexts());
  const hits = words.map((word) => new Set([...texts].filter(([, text]) => text.includes(word)).map(([key]) => key)));
  return matches.filter(({ title, detail, rule, rule_text, facts, quote, place, name, task, tool, episode }) => {
    const own = [title, detail, rule, rule_text, facts, quote, place, name, task, tool].join("\n").toLowerCase();
    return words.every((word, at) => hits[at].has(episode) || own.includes(word));
  });
}

function drawRow(entry) {
  const outcome = entry.outcome !== entry.title && entry.outcome;
  const where = [entry.name ?? entry.place, entry.task && `task ${entry.task}`, entry.tool].filter(Boolean).join(" · ");
  const link = element(
    "a",
    { href: linkToEntry(entry) },
    element("b", {}, entry.title),
    element("span.tag", {}, marks.of(entry)),
    element("small", {}, outcome && [element(entry.is_bad ? "span.bad" : "span", {}, outcome), " · "], where),
    element("small", {}, entry.can_mark ? (entry.quote ?? entry.detail) : entry.rule),
  );
  return element("li", {}, link);
}

function rowOf(entry) {
  return rows.children[state.matches.indexOf(entry)]?.firstChild;
}

/** Draw rows until there are `count`, since drawing thousands at once would be slow. */
function drawRows(count) {
  rows.append(...state.matches.slice(rows.children.length, count).map(drawRow));
  byId("more").hidden = rows.children.length >= state.matches.length;
}

function showList(isNew) {
  const [found, all] = [state.matches.length, state.index.entries.length].map((count) => count.toLocaleString("en"));
  const episodes = new Set(state.matches.map((entry) => entry.episode));
  const within = episodes.has(undefined) || episodes.size === state.matches.length ? "" : `, in ${counted(episodes.size, "episode")}`;
  byId("count").textContent = episodes.size ? `Showing ${found} of ${all}${within}` : "Nothing that this page lists matches.";
  if (isNew) {
    rows.replaceChildren();
    byId("list").scrollTop = 0;
  }
  drawRows(Math.max(ROWS_AT_ONCE, state.matches.indexOf(state.current) + 10));
  rows.querySelector("[aria-current]")?.removeAttribute("aria-current");
  rowOf(state.current)?.setAttribute("aria-current", "true");
  rowOf(state.current)?.scrollIntoView({ block: "nearest" });
}

// The reader

/** The entry that the fragment names. With none, a wide screen shows the first match. */
function chooseEntry(now) {
  const { entries } = state.index;
  const named = entries.find((entry) => entry.id === now.get("entry"));
  if (named || !now.has("episode")) return named ?? (narrow.matches ? undefined : state.matches[0]);
  const own = entries.filter((entry) => entry.episode + 1 === Number(now.get("episode")));
  const isHere = (entry) => entry.message + 1 === Number(now.get("message")) && entry.thread === (now.get("thread") ?? undefined);
  return own.find(isHere) ?? (own.includes(state.current) ? state.current : own[0]);
}

function showReader(now, transcript, whyMissing) {
  const entry = state.current;
  const isPlace = now.has("episode") && now.get("entry") !== entry?.id; // the link is to a place, not to an entry
  const thread = (isPlace ? now.get("thread") : entry?.thread) ?? "";
  const key = JSON.stringify([entry?.episode ?? entry?.id ?? now.get("episode"), thread, linkTo({})]);
  if (!entry) {
    const why = now.has("episode") ? "This page does not hold that episode." : "";
    reader.replaceChildren(element("div.content", {}, element("p.quiet", {}, why)));
  } else if (key !== state.readerKey) {
    const entries = entry.episode === undefined ? [entry] : state.index.entries.filter((one) => one.episode === entry.episode);
    reader.replaceChildren(...drawTranscript({ transcript, thread, entries, words: searchWords(), whyMissing, linkTo, onMark }));
  }
  state.readerKey = key;
  const card = entry && reader.querySelector(`[data-entry="${entry.id}"]`);
  const linked = reader.querySelector(`[data-message="${Number(now.get("message"))}"]`);
  const message = isPlace ? linked : card?.closest(".message");
  for (const old of reader.querySelectorAll(".current")) old.classList.remove("current");
  for (const node of [card, message]) node?.classList.add("current");
  const target = message ?? card;
  if (target) target.scrollIntoView({ block: "start" });
  else reader.scrollTop = 0;
  if (!isPlace) card?.scrollIntoView({ block: "nearest" });
  return isPlace ? target : card;
}

function onMark(entry, mark) {
  marks.toggle(entry, mark);
  const entries = state.index.entries.filter((one) => one === entry || isSameCall(one, entry));
  for (const one of entries) {
    const row = reader.querySelector(`[data-entry="${one.id}"] .marks`);
    if (row) showMark(row, one, { transcript: state.transcript, entries });
  }
  const tag = rowOf(entry)?.querySelector(".tag");
  if (tag) tag.textContent = marks.of(entry) ?? "";
  showExport();
}

function showExport() {
  const count = state.index.entries.filter((entry) => marks.of(entry)).length;
  byId("export").hidden = !count;
  byId("export").textContent = `Export ${counted(count, "mark")}`;
  byId("exported").textContent = "";
}

// Navigation

function showView() {
  const [viewing, wasViewing] = [isViewing(), byId("overview").hidden];
  if (viewing && !wasViewing) state.overview = { focus: document.activeElement, scroll: scrollY };
  [byId("overview").hidden, byId("viewer").hidden] = [viewing, !viewing];
  document.body.classList.toggle("viewing", viewing);
  byId(viewing ? "to-list" : "to-overview").setAttribute("aria-current", "page");
  byId(viewing ? "to-overview" : "to-list").removeAttribute("aria-current");
  if (!viewing && wasViewing) {
    state.overview.focus?.focus({ preventScroll: true });
    scrollTo(0, state.overview.scroll);
    state.listKey = null;
  }
}

/** Show what the fragment names. Call it through `inTurn`, so that no two overlap. */
async function render() {
  const [now, listKey] = [fragment(), linkTo({})];
  state.hash = location.hash;
  showView();
  if (!isViewing()) return;
  showFilters();
  const isNewList = listKey !== state.listKey;
  const matches = isNewList ? await findMatches() : state.matches;
  const previous = state.current;
  Object.assign(state, { matches, listKey });
  state.current = chooseEntry(now);
  const isReading = Boolean(state.current) && (now.has("entry") || now.has("episode"));
  byId("viewer").classList.toggle("reading", isReading);
  showList(isNewList);
  let whyMissing = state.current?.episode === undefined ? "" : state.index.why_no_transcript;
  const transcript = await unpack(state.current?.episode).catch(() => {
    whyMissing = "This transcript is damaged. Scan the logs again.";
    return null;
  });
  state.transcript = transcript;
  const target = showReader(now, transcript, whyMissing) ?? rowOf(previous) ?? rowOf(matches[0]);
  if (!form.contains(document.activeElement)) target?.focus({ preventScroll: reader.contains(target) });
}

/** Go to the next or the previous match, without adding to the history. */
function stepEntry(step) {
  const { entries } = state.index;
  const from = entries.findIndex((entry) => entry.id === fragment().get("entry"));
  const at = from >= 0 ? from : entries.indexOf(state.current);
  const matching = new Set(state.matches);
  const next = (step > 0 ? entries.slice(at + 1) : entries.slice(0, Math.max(at, 0)).reverse()).find((one) => matching.has(one));
  if (next) location.replace(linkToEntry(next));
}

function stepMessage(step) {
  const messages = [...reader.querySelectorAll("[data-message]")];
  const number = fragment().get("message") ?? reader.querySelector(".message.current")?.dataset.message;
  const at = messages.findIndex((message) => message.dataset.message === number);
  const next = at < 0 ? messages.at(step > 0 ? 0 : -1) : messages[at + step];
  if (next) location.replace(next.querySelector("a").getAttribute("href"));
}

/** Mark the finding that has the focus, or else the current one. */
function markCurrent(mark) {
  const card = document.activeElement.closest("[data-entry]") ?? reader.querySelector(".fault.current");
  card?.querySelector(`[data-mark="${mark}"]`)?.click();
}

const KEYS = new Map(
  Object.entries({
    j: () => stepEntry(1),
    k: () => stepEntry(-1),
    n: () => stepMessage(1),
    p: () => stepMessage(-1),
    r: () => markCurrent("right"),
    w: () => markCurrent("wrong"),
    "/": () => form.elements.q.focus(),
    Escape: () => (location.hash = narrow.matches && state.current ? linkTo({}) : ""),
  }),
);

function onKey(event) {
  if (!isViewing() || event.ctrlKey || event.metaKey || event.altKey) return;
  const isInForm = form.contains(event.target);
  if (isInForm ? event.key !== "Escape" && (event.key !== "Enter" || event.target.name !== "q") : !KEYS.has(event.key)) return;
  event.preventDefault();
  if (!isInForm) return inTurn(KEYS.get(event.key));
  event.target.blur();
  applySearch();
  inTurn(render);
}

/** Act once all that came before is drawn, so that a quick "j r" marks the finding that "j" went to. */
function inTurn(action) {
  const follow = () => location.hash !== state.hash && render();
  state.work = state.work.then(follow).then(action).then(follow).catch(reportError);
}

/** Typing adds one step to the history, however many letters it takes. */
function applySearch() {
  const [typed, before] = [form.elements.q.value.trim(), fragment().get("q") ?? ""];
  if (typed === before || !isViewing()) return;
  if (typed && before) location.replace(linkTo({ q: typed }));
  else location.hash = linkTo({ q: typed });
}

async function start() {
  state.index = await unpack("index");
  marks.load();
  form.querySelectorAll("select").forEach(fillFilter);
  let timer;
  form.addEventListener("input", ({ target }) => {
    clearTimeout(timer);
    if (target.name === "q") timer = setTimeout(applySearch, SEARCH_DELAY);
    else location.hash = linkTo({ q: form.elements.q.value.trim(), [target.name]: target.value });
  });
  byId("more").addEventListener("click", () => {
    const first = rows.children.length;
    drawRows(first + ROWS_AT_ONCE);
    rows.children[first].firstChild.focus();
  });
  byId("export").addEventListener("click", async () => {
    byId("exported").textContent = await exportMarks(state.index.entries);
  });
  addEventListener("hashchange", () => inTurn());
  addEventListener("keydown", onKey);
  narrow.addEventListener("change", () => inTurn(render));
  byId("mark-keys").hidden = !state.index.entries.some((entry) => entry.can_mark);
  byId("bar").hidden = false;
  showExport();
  inTurn();
}

start().catch((error) => {
  const why = "This browser cannot open the transcripts. Use a newer one, or run knowdo report again.";
  byId("overview").prepend(element("p.bad", {}, why));
  reportError(error);
});
