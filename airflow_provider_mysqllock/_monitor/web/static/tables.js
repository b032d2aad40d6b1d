// The tables of the live locks and of the latest skips.

import { breakable, code, count, detail, div, el } from "./dom.js";
import { ago, duration, elapsed, moment } from "./time.js";

const SHORTEST_SCALE = 60; // Seconds. With none, a lock taken just now would fill its bar.
const ORDINALS = new Intl.PluralRules("en", { type: "ordinal" });

export const HIDDEN = "A task of a DAG that you may not read";
export const taskName = (task) => `${task.dag_id}.${task.task_id}${task.map_index >= 0 ? `[${task.map_index}]` : ""}`;

const ordinal = (n) => n + ({ one: "st", two: "nd", few: "rd" }[ORDINALS.select(n)] ?? "th");

/** @param context what tells this mention of the party from its others, so that its link can keep the focus. */
function who(party, context, ...remarks) {
  const cell = (...children) => el("td", { className: "who" }, ...children, ...remarks);
  if (!party) return cell(detail("Not known"));
  if (party.hidden) return cell(HIDDEN);
  const { task, url, user, host, connection_id } = party;
  const connection = connection_id && `MySQL connection ${connection_id}`;
  if (!task) return cell(connection, detail(user && `${user}@${host}`, "no known task"));
  const name = breakable(taskName(task));
  const title = ["Open the log", connection].filter(Boolean).join(" · ");
  return cell(
    url ? el("a", { href: url, title, data: { key: `${context} ${url}` } }, name) : name,
    detail(breakable(task.run_id), task.try_number > 1 && `try ${task.try_number}`, host, !url && "not found in this Airflow"),
  );
}

function forHowLong({ since, at_least }) {
  const cell = (...children) => el("td", { className: "how-long" }, ...children);
  if (!since) return cell(detail("The server does not say"));
  const bar = div("track", el("div", { className: "bar", data: { since } }));
  return cell(div("span", elapsed(since, at_least ? "≥ " : ""), bar), detail(`since ${moment(since)}`));
}

function nameCell({ name, server_name, conn_id, team }, several, rowSpan, state) {
  const where = [several && conn_id, team && `team ${team}`, server_name && server_name !== name && `as ${server_name}`];
  return el("th", { scope: "row", rowSpan }, div("name", breakable(name)), detail(state, ...where));
}

function occupancy({ holders, max_holders }) {
  if (!holders.length) return "Free";
  if (max_holders === null) return `Shared by ${count(holders.length, "holder")}`;
  return max_holders > 1 && `${holders.length} of ${max_holders} holders`;
}

/** What keeps a waiter from the lock besides its holders, and why it does not skip. */
function explanation(waiter) {
  if (waiter.hidden) return [];
  const place = waiter.place ? `${ordinal(waiter.place)} in line` : waiter.rescheduled && "Joins the line when it is back";
  const reason = waiter.reason ? `waits, since ${waiter.reason}` : "waits as long as its lock_timeout allows";
  const names = waiter.waits_for.flatMap((name, at) => [at && ", ", code(name)]);
  return [
    div("remark", place ? [el("b", {}, place), ` · ${reason}`] : `It ${reason}`),
    names.length && div("remark obstacle", "Also needs ", names, ", which someone else holds"),
    waiter.paused && div("remark obstacle", "Its DAG is paused, so it cannot take the lock"),
  ];
}

function lockRows(lock, several) {
  const rows = [
    ...lock.holders.map((party) => ["holding", party]),
    ...lock.members.map((party) => ["member", party]),
    ...lock.waiters.map((party) => [
      party.deferred ? "deferred" : party.rescheduled ? "rescheduled" : "waiting",
      party,
      ...explanation(party),
    ]),
  ];
  return rows.map(([role, party, ...remarks], index) =>
    el(
      "tr",
      { className: role },
      index === 0 && nameCell(lock, several, rows.length, occupancy(lock)),
      el("td", { className: "state" }, el("span", { className: "badge" }, role)),
      who(party, `${lock.conn_id} ${lock.key}`, ...remarks),
      forHowLong(party),
    ),
  );
}

function skipRow(skip, several) {
  const { holder } = skip;
  const held = holder?.since && `Had held it for ${holder.at_least ? "≥ " : ""}${duration(skip.at - holder.since)}`;
  return el(
    "tr",
    { className: "skipped" },
    nameCell(skip, several, 1),
    el("td", { className: "when" }, ago(skip.at), detail(moment(skip.at))),
    who(skip.skipped, "skipped"),
    who(holder, skip.skipped.url, held && detail(held)),
  );
}

function table(columns, bodies) {
  const head = el("thead", {}, el("tr", {}, columns.map((column) => el("th", { scope: "col" }, column))));
  return el("table", {}, head, bodies.map((rows) => el("tbody", {}, rows)));
}

/** @param several whether there are several connections, so that each lock names its own. */
export const liveTable = (locks, several) =>
  table(["Lock", "State", "Who", "For how long"], locks.map((lock) => lockRows(lock, several)));

export const skipsTable = (skips, several) =>
  table(["Lock", "When", "Skipped task", "Holder at the time"], skips.map((skip) => skipRow(skip, several)));

/** Draw the live bars to one scale. */
export function scaleBars(now) {
  const bars = [...document.querySelectorAll(".bar")];
  const scale = bars.reduce((longest, bar) => Math.max(longest, now - bar.dataset.since), SHORTEST_SCALE);
  for (const bar of bars) bar.style.width = `${(100 * (now - bar.dataset.since)) / scale}%`;
}
