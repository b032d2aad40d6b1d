// Fetch what the address asks for, again and again, and draw it.

import { address, follow, setAddress } from "./airflow.js";
import { $, code, count, el, empty, redraw } from "./dom.js";
import { liveTable, scaleBars, skipsTable } from "./tables.js";
import { moment, readZone, tick, zoneName } from "./time.js";
import { drawnSpan, timeline } from "./timeline.js";

const FOCUS_KEYS = ["dag_id", "run_id", "task_id", "map_index"];
const SPAN_KEYS = ["hours", "until"];

const pick = (keys) => [...address()].filter(([key, value]) => keys.includes(key) && value);
const folded = (text) => text.trim().normalize("NFC").toLowerCase();
const filter = () => folded($("#filter").value);

/** One of the API's answers, kept fresh. */
class Feed {
  data = null;
  failure = "";

  constructor(path, seconds, query) {
    Object.assign(this, { path, seconds, query });
  }

  async refresh() {
    clearTimeout(this.timer);
    const mine = (this.request = Symbol());
    const update = document.hidden && this.data ? {} : await this.fetch();
    if (this.request !== mine) return;
    Object.assign(this, update);
    this.timer = setTimeout(() => this.refresh(), 1000 * (this.failure ? 3 : this.seconds));
    draw();
  }

  async fetch() {
    try {
      const url = `${this.path}?${new URLSearchParams(this.query())}`;
      const response = await fetch(url, { signal: AbortSignal.timeout(30_000) });
      const body = await response.json().catch(() => null);
      if (response.ok && body) return { data: body, failure: "", receivedAt: performance.now() };
      const said = body?.detail?.map?.(({ loc, msg }) => `${loc.at(-1)}: ${msg}.`).join(" ") ?? body?.detail;
      const cause = response.status === 401 ? "Your login has ended; reload the page." : said;
      // What the user may no longer see must not stay on the screen. After an outage it stays, dimmed.
      const refused = response.status >= 400 && response.status < 500;
      return { failure: cause || `Airflow answered ${response.status}.`, ...(refused && { data: null }) };
    } catch (error) {
      return { failure: error.message };
    }
  }
}

const live = new Feed("api/locks", 3, () => pick(FOCUS_KEYS));
const past = new Feed("api/history", 15, () => [...pick([...FOCUS_KEYS, ...SPAN_KEYS]), ["search", filter()]]);
const drawn = new Map();

/** Drawing again drops the text that the user has selected, so a part is drawn only when its inputs have changed. */
function drawPart(selector, inputs, build) {
  const state = JSON.stringify([inputs, filter(), zoneName()], (key, value) =>
    key === "now" ? 0 : key === "since" && value ? Math.round(value / 10) : value,
  );
  if (drawn.get(selector) !== state) redraw($(selector), ...(inputs ? [build()].flat() : []));
  drawn.set(selector, state);
}

function notices({ servers, unlisted }) {
  const notice = (tone, ...text) => el("p", { className: `notice ${tone}` }, ...text);
  const setting = () => code("[mysqllock] conn_ids");
  return [
    !servers.length && notice("warning", "No connection is looked at: ", setting(), " is empty."),
    ...servers
      .filter((server) => server.error)
      .map(({ conn_id, error }) => notice("error", "The locks on ", code(conn_id), " could not be read. ", error)),
    ...servers
      .filter((server) => server.no_work_until)
      .map(({ conn_id, no_work_until }) => {
        const rest = ` has only just started or become writable. No work starts until ${moment(no_work_until)}.`;
        return notice("warning", "The server of ", code(conn_id), rest);
      }),
    ...[...Map.groupBy(unlisted, (use) => use.conn_id)].map(([conn_id, uses]) => {
      const dags = uses.map((use) => use.dag_id).join(", ");
      const rest = ", which this page does not look at. Add it to ";
      return notice("warning", `Tasks of ${dags} lock on `, code(conn_id), rest, setting(), ".");
    }),
  ];
}

function noLocks({ servers, unlisted, focus }) {
  if (filter()) return empty("No lock matches the filter");
  if (servers.some((server) => server.error)) return empty("No lock is held on the servers that answered");
  if (focus.length) return empty(`No one holds ${focus.length > 1 ? "these locks" : "this lock"} now`);
  if (pick(FOCUS_KEYS).length) return empty("No lock to show");
  if (unlisted.length) return empty("No lock is held on the connections that this page looks at");
  return empty(
    "No lock is held",
    "A task shows here while it holds or waits for one. To lock a task, write ",
    code('@task.mysql_lock(lock_name="…")'),
    " over its function.",
  );
}

function summary(shown, all) {
  const held = (locks) => locks.filter((lock) => lock.holder).length;
  const waiters = shown.reduce((sum, lock) => sum + lock.waiters.length, 0);
  return `${filter() ? `${held(shown)} of ` : ""}${count(held(all), "lock")} held · ${count(waiters, "waiter")}`;
}

function banner(names) {
  const { dag_id, run_id, task_id, map_index } = Object.fromEntries(pick(FOCUS_KEYS));
  const task = [dag_id, task_id].filter(Boolean).join(".") + (map_index >= 0 ? `[${map_index}]` : "");
  const subject = [task && code(task), run_id && [" in run ", code(run_id)]].flat();
  if (!names) return ["Only the locks of ", ...subject, "."];
  if (!names.length) return [...subject, " has not asked for a lock lately."];
  const shown = names.slice(0, 3).flatMap((name, at) => [at && ", ", code(name)]);
  return ["Only ", ...shown, names.length > 3 && ` and ${names.length - 3} more`, ", for ", ...subject, "."];
}

function footer({ servers }) {
  const partial = servers.filter((server) => !server.error && !server.lists_all).map((server) => server.conn_id);
  return [
    `Times are in ${zoneName()}. `,
    partial.length &&
      `On ${partial.join(", ")}, another program's lock shows only when a task wants it. ` +
        "With SELECT on performance_schema.metadata_locks, all do.",
  ];
}

function draw() {
  const { data } = live;
  const history = data && past.data;
  const failure = live.failure || past.failure;
  const subject = live.failure ? "The locks" : "The timeline";
  Object.assign($("#failure"), { hidden: !failure, textContent: failure && `${subject} could not be read. ${failure}` });
  document.body.classList.toggle("stale", Boolean(live.failure));
  $("main").hidden = !data;
  $("#focus").hidden = !pick(FOCUS_KEYS).length;
  $("#hours").value = address().get("hours") ?? "";
  $("#later").ariaDisabled = !address().get("until");

  const matches = (item) => folded(`${item.name}\n${item.server_name ?? ""}`).includes(filter());
  const [locks, skips] = [data?.locks.filter(matches), data?.skips.filter(matches)];
  const several = data?.servers.length > 1;
  $("#summary").textContent = data ? summary(locks, data.locks) : failure ? "" : "Loading…";
  drawPart("#focus > span", [pick(FOCUS_KEYS), data?.focus], () => banner(data?.focus));
  drawPart("#notices", data && [data.servers, data.unlisted], () => notices(data));
  drawPart("#live", data, () => (locks.length ? liveTable(locks, several) : noLocks(data)));
  drawPart("#skips", skips, () =>
    skips.length ? skipsTable(skips, several) : empty(filter() ? "No skip matches the filter" : "No task was skipped lately"),
  );
  drawPart("#timeline", history && [past.receivedAt, innerWidth], () =>
    timeline(history, span(), { several, filtered: Boolean(filter()) }),
  );
  drawPart("#footer", data?.servers, () => footer(data));
  if (!history) Object.assign($("#tip"), { hidden: true, textContent: "" });
  advance();
}

/** Move the durations on, by the server's clock. They stand still while the data is stale. */
function advance() {
  if (!live.data) return;
  const now = live.data.now + (live.failure ? 0 : (performance.now() - live.receivedAt) / 1000);
  tick(now);
  scaleBars(now);
}

const span = () => drawnSpan(past.data, !pick(SPAN_KEYS).length);

/** Show the span before or after this one. Going back starts where the tasks that were read end. */
function shift(direction) {
  if (!past.data) return;
  const { since, until, complete_since, now } = past.data;
  const end = direction < 0 ? complete_since : until + (until - since);
  setAddress({ hours: address().get("hours") ?? 24, until: end < now - 1 && Math.ceil(end) });
}

function refresh() {
  live.refresh();
  past.refresh();
}

let focus = null;
let typing = 0;

function onAddress() {
  const before = focus;
  focus = String(pick(FOCUS_KEYS));
  if (focus !== before) for (const feed of [live, past]) Object.assign(feed, { data: null, failure: "" });
  draw();
  refresh();
}

$("#filter").addEventListener("input", () => {
  draw();
  clearTimeout(typing);
  typing = setTimeout(() => past.refresh(), 250);
});
$("#focus button").addEventListener("click", () => setAddress(Object.fromEntries(FOCUS_KEYS.map((key) => [key, ""]))));
$("#hours").addEventListener("change", ({ target: { value } }) => setAddress(value ? { hours: value } : { hours: "", until: "" }));
$("#earlier").addEventListener("click", () => shift(-1));
$("#later").addEventListener("click", () => shift(1));
document.addEventListener("visibilitychange", refresh);
addEventListener("resize", draw);
setInterval(advance, 1000);
readZone();
follow(onAddress, () => {
  readZone();
  draw();
});
