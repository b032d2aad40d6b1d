// Text from the server reaches the page only as text nodes, never as markup.

const REFRESH_MS = 3000;
const SHORTEST_SCALE = 60; // Seconds. Or a lock taken just now would fill its bar.
const TASK_KEYS = ["dag_id", "run_id", "task_id", "map_index"];

// Airflow shows this page in a frame of its own origin.
const airflow = window.frameElement ? window.parent : null;
const $ = (selector) => document.querySelector(selector);

let task = new URLSearchParams(
  [...new URLSearchParams(location.search || airflow?.location.search)].filter(([key]) => TASK_KEYS.includes(key)),
);
let data = null;
let receivedAt = 0;
let drawn = "";
let timer = 0;
let request = null;

function el(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

const div = (className, ...children) => el("div", { className }, ...children);
const code = (text) => el("code", {}, text);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const folded = (text) => text.trim().normalize("NFC").toLowerCase();

function duration(seconds) {
  const [s, min, h] = [1, 60, 3600].map((unit) => Math.floor(Math.max(0, seconds) / unit));
  if (h >= 48) return `${Math.floor(h / 24)} d ${h % 24} h`;
  if (h) return `${h} h ${min % 60} min`;
  return min ? `${min} min ${s % 60} s` : `${s} s`;
}

function who(party, remark) {
  if (!party) return el("td", { className: "detail" }, "Not known");
  if (party.hidden) return el("td", {}, "A task of a DAG that you may not read");
  const { task, url, user, host, connection_id } = party;
  const session = connection_id && `connection ${connection_id}`;
  let title = `MySQL ${session}`;
  let details = [user && `${user}@${host}`, "no known task"];
  if (task) {
    title = `${task.dag_id}.${task.task_id}${task.map_index >= 0 ? `[${task.map_index}]` : ""}`;
    details = [task.run_id, `try ${task.try_number}`, host, !url && "not found in this Airflow"];
  }
  return el(
    "td",
    {},
    url ? el("a", { href: url, title: ["Open the log", session].filter(Boolean).join(" · ") }, title) : title,
    div("detail", details.filter(Boolean).join(" · ")),
    remark && div("detail", remark),
  );
}

function clock(since, prefix = "", suffix = "") {
  const time = el("time", { title: new Date(since * 1000).toString() });
  Object.assign(time.dataset, { since, prefix, suffix });
  return time;
}

function span(party) {
  if (!party?.since) return el("td", { className: "detail" }, party && "The server does not say");
  return el("td", {}, div("span", clock(party.since, party.at_least ? "≥ " : ""), div("track", div("bar"))));
}

function nameCell({ name, server_name, conn_id }, rowSpan = 1) {
  const details = [data.servers.length > 1 && conn_id, server_name && server_name !== name && `as ${server_name}`];
  return el("th", { scope: "row", rowSpan }, div("name", name), div("detail", details.filter(Boolean).join(" · ")));
}

function lockRows(lock) {
  const rows = [
    [lock.holder ? "holding" : "free", lock.holder],
    ...lock.members.map((party) => ["member", party]),
    ...lock.waiters.map((party) => [party.deferred ? "deferred" : "waiting", party]),
  ];
  return rows.map(([role, party], index) =>
    el(
      "tr",
      { className: role },
      index === 0 && nameCell(lock, rows.length),
      el("td", {}, el("span", { className: "badge" }, role)),
      party ? who(party) : el("td", { className: "detail" }, "A waiter is about to take it"),
      span(party),
    ),
  );
}

function skipRows(skip) {
  const { holder } = skip;
  const held = holder?.since && `Had held it for ${holder.at_least ? "≥ " : ""}${duration(skip.at - holder.since)}`;
  const when = el("td", {}, clock(skip.at, "", " ago"));
  return [el("tr", { className: "skipped" }, nameCell(skip), when, who(skip.skipped), who(holder, held))];
}

function table(columns, items, rows) {
  const head = el("thead", {}, el("tr", {}, ...columns.map((column) => el("th", { scope: "col" }, column))));
  return el("table", {}, head, ...items.map((item) => el("tbody", {}, ...rows(item))));
}

const empty = (title, ...text) => el("p", { className: "empty" }, el("strong", {}, title), ...text);
const notice = (tone, ...text) => el("p", { className: `notice ${tone}` }, ...text);

function noLocks(filter) {
  if (filter) return empty("No lock matches the filter");
  if (data.servers.some((server) => server.error)) return empty("No lock is held on the servers that answered");
  if (data.unlisted.length) return empty("No lock is held on the connections that this page looks at");
  if (data.focus.length) return empty("No one holds this task's lock now");
  return empty(
    "No lock is held",
    "A task shows here while it holds or waits for one. To lock a task, write ",
    code('@task.mysql_lock(lock_name="…")'),
    " over its function.",
  );
}

function notices() {
  const setting = () => code("[mysqllock] conn_ids");
  const unlisted = Map.groupBy(data.unlisted, (use) => use.conn_id);
  return [
    ...(data.servers.length ? [] : [notice("warning", "No connection is looked at: ", setting(), " is empty.")]),
    ...data.servers
      .filter((server) => server.error)
      .map(({ conn_id, error }) => notice("error", "The locks on ", code(conn_id), " could not be read. ", error)),
    ...[...unlisted].map(([conn_id, uses]) => {
      const dags = uses.map((use) => use.dag_id).join(", ");
      const rest = ", which this page does not look at. Add it to ";
      return notice("warning", `Tasks of ${dags} lock on `, code(conn_id), rest, setting(), ".");
    }),
  ];
}

function draw() {
  const filter = folded($("#filter").value);
  // Drawing again would drop the user's selection and focus, so it waits for a change.
  const state = JSON.stringify([filter, data], (key, value) =>
    key === "now" ? 0 : key === "since" && value ? Math.round(value / 10) : value,
  );
  if (state !== drawn) {
    drawn = state;
    const matches = (item) => folded(`${item.name}\n${item.server_name ?? ""}`).includes(filter);
    const [locks, skips] = [data.locks.filter(matches), data.skips.filter(matches)];
    const waiters = locks.reduce((sum, lock) => sum + lock.waiters.length, 0);
    const held = locks.filter((lock) => lock.holder).length;
    $("#summary").textContent = `${count(held, "lock")} held · ${count(waiters, "waiter")}`;
    $("#focus").hidden = !data.focus.length;
    $("#focus span").textContent = `Only what concerns ${task.get("dag_id")}.${task.get("task_id")}.`;
    $("#notices").replaceChildren(...notices());
    $("#live").replaceChildren(
      locks.length ? table(["Lock", "State", "Who", "For how long"], locks, lockRows) : noLocks(filter),
    );
    $("#skips").replaceChildren(
      skips.length
        ? table(["Lock", "When", "Skipped task", "Holder at the time"], skips, skipRows)
        : empty(filter ? "No skip matches the filter" : "No task was skipped lately"),
    );
    const partial = data.servers.filter((server) => !server.error && !server.lists_all).map((server) => server.conn_id);
    $("#footer").textContent = partial.length
      ? `On ${partial.join(", ")}, another program's lock shows only when a task wants it. ` +
        "With SELECT on performance_schema.metadata_locks, all do."
      : "";
  }
  tick();
}

function tick() {
  if (!data) return;
  // By the server's clock, and standing still while the data is stale.
  const now = data.now + ($("#failure").hidden ? (performance.now() - receivedAt) / 1000 : 0);
  const age = (time) => now - time.dataset.since;
  for (const time of document.querySelectorAll("time")) {
    const text = duration(age(time));
    // "Ago" needs only the first unit.
    const shown = time.dataset.suffix ? text.split(" ", 2).join(" ") : text;
    time.textContent = time.dataset.prefix + shown + time.dataset.suffix;
  }
  const live = [...document.querySelectorAll(".span time")];
  const scale = live.reduce((longest, time) => Math.max(longest, age(time)), SHORTEST_SCALE);
  for (const time of live) time.nextSibling.firstChild.style.width = `${(100 * age(time)) / scale}%`;
}

async function refresh() {
  clearTimeout(timer);
  const mine = (request = Symbol());
  let failure = "";
  try {
    if (!document.hidden || !data) {
      const response = await fetch(`api/locks?${task}`, { signal: AbortSignal.timeout(30_000) });
      if (response.status === 401) throw new Error("Your login has ended; reload the page.");
      const body = await response.json().catch(() => null);
      if (!response.ok || !body) {
        throw new Error(typeof body?.detail === "string" ? body.detail : `Airflow answered ${response.status}.`);
      }
      if (request === mine) [data, receivedAt] = [body, performance.now()];
    }
  } catch (error) {
    failure = `The locks could not be refreshed. ${error.message}`;
  }
  if (request !== mine) return;
  Object.assign($("#failure"), { hidden: !failure, textContent: failure });
  document.body.classList.toggle("stale", Boolean(failure));
  timer = setTimeout(refresh, REFRESH_MS);
  if (data) draw();
}

function followTheme() {
  const root = airflow?.document.documentElement;
  const dark = root ? root.classList.contains("dark") : matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.classList.toggle("dark", dark);
  // A frame in the same colour scheme as its parent is transparent, so Airflow's own background shows.
  if (root) document.documentElement.style.background = "none";
}

function setTask(query) {
  task = query;
  history.replaceState(null, "", task.size ? `?${task}` : location.pathname);
}

if (airflow) {
  new MutationObserver(followTheme).observe(airflow.document.documentElement, { attributeFilter: ["class"] });
  // A link would open inside the frame, so hand it to Airflow's router.
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    airflow.history.pushState(null, "", link.href);
    airflow.dispatchEvent(new airflow.PopStateEvent("popstate"));
  });
}
$("#filter").addEventListener("input", () => data && draw());
$("#focus button").addEventListener("click", () => {
  setTask(new URLSearchParams());
  refresh();
});
document.addEventListener("visibilitychange", refresh);
setInterval(tick, 1000);
followTheme();
setTask(task);
refresh();
