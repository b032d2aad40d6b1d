// The timeline: for each lock, one lane for each task that has asked for it.

import { $, breakable, count, detail, div, el, empty } from "./dom.js";
import { HIDDEN, taskName } from "./tables.js";
import { ago, dateTime, duration, moment, offset } from "./time.js";

const STEPS = [10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800];
const PIXELS_PER_LABEL = 90;
const MAX_ROWS = 8; // In a lane with more events at a time, some are drawn over others.
const HOLDS = ["held", "lost"];

/** The span that is drawn. One that is fitted leaves out the time before the first event. */
export function drawnSpan({ complete_since, since, until, timelines }, fitted) {
  if (!fitted || !timelines.length) return { since, until };
  const first = Math.min(...timelines.flatMap(({ lanes }) => lanes.map((lane) => lane.events[0].asked)));
  return { since: Math.max(complete_since, until - Math.max(60, 1.03 * (until - first))), until };
}

function ticks({ since, until }) {
  const section = $("#timeline").clientWidth;
  const room = (section > 700 ? section - 500 : section) / PIXELS_PER_LABEL;
  const step = STEPS.find((seconds) => (until - since) / seconds <= room) ?? STEPS.at(-1);
  const found = [];
  for (let at = since - ((since + offset(since)) % step) + step; at < until; at += step) {
    const [date, time] = dateTime(Math.round(at)).split(" ");
    const isDay = step >= 86400 || time === "00:00:00";
    found.push({ at, label: isDay ? date.slice(5) : time.slice(0, step < 60 ? 8 : 5) });
  }
  return found;
}

/** The lines of an event's tooltip, which are also its link's name. */
function story(event, now) {
  const { kind, asked, since, until, task, task_state } = event;
  const waited = since - asked >= 1 && `Waited ${duration(since - asked)} from ${moment(asked)}`;
  const held = `Held ${duration((until ?? now) - since)} from ${moment(since)}`;
  const outcome = {
    held: [until ? held : `${held}, and still holds`, task_state === "failed" && "The task failed"],
    lost: [held, `Lost the lock at ${until && moment(until)}`],
    skipped: [`Skipped at ${moment(since)}`],
    failed: [`Failed without the lock at ${moment(since)}`],
    waiting: [until ? `Stopped waiting at ${moment(until)}` : "Still waits"],
  }[kind];
  return [task ? taskName(task) : HIDDEN, task?.run_id, waited, ...outcome].filter(Boolean);
}

/** Give each event the first row in which it overlaps no other. */
function rows(events, span) {
  const slack = (span.until - span.since) / 2000; // Less than a pixel.
  const ends = [];
  return events.map((event) => {
    const free = ends.findIndex((end) => end <= event.asked + slack);
    const row = free >= 0 ? free : ends.length < MAX_ROWS ? ends.length : ends.indexOf(Math.min(...ends));
    ends[row] = event.until ?? Infinity;
    return row;
  });
}

const percent = (at, { since, until }) => `${(100 * (at - since)) / (until - since)}%`;

function eventLink(event, row, lock, span, now) {
  const clip = (at) => Math.min(Math.max(at, span.since), span.until);
  const [asked, since, until] = [event.asked, event.since, event.until ?? now].map(clip);
  const width = (seconds, whole) => ({ width: `${whole ? (100 * seconds) / whole : 0}%` });
  const waited = event.kind === "waiting" || event.since - event.asked >= 1;
  const mark = event.kind === "held" || event.kind === "waiting" ? event.task_state === "failed" && "failed" : event.kind;
  return el(
    "a",
    {
      className: `event ${event.kind}`,
      ...(event.url && { href: event.url }),
      tabIndex: -1,
      ariaLabel: story(event, now).join("\n"),
      data: { key: `${lock.conn_id} ${lock.key} ${event.url ?? event.asked}` },
      style: { left: percent(asked, span), gridRow: row + 1, ...width(until - asked, span.until - span.since) },
    },
    waited && el("i", { className: "wait", style: width(since - asked, until - asked) }),
    HOLDS.includes(event.kind) && el("i", { className: "hold" }),
    mark && event.until <= span.until && el("i", { className: `mark ${mark}` }),
  );
}

function verdict({ events, last_ran, skipped_in_a_row: skipped }, history) {
  const goesOn = (kind) => history.until === history.now && events.some((event) => event.kind === kind && !event.until);
  const never = goesOn("waiting") ? "Waiting now" : "Did not run in this span";
  return div(
    "verdict",
    skipped && el("b", {}, `${count(skipped, "run")} skipped${skipped > 1 ? " in a row" : ""}`),
    div("detail", goesOn("held") ? "Running now" : last_ran ? ["Last ran ", ago(last_ran)] : never),
  );
}

function laneRow(lane, lock, history, span, grid) {
  const events = lane.events.filter((event) => (event.until ?? history.now) >= span.since);
  const links = rows(events, span).map((row, at) => eventLink(events[at], row, lock, span, history.now));
  if (links.length) links.at(-1).tabIndex = 0; // Tab stops once in a lane, and the arrow keys move along it.
  return div(
    "lane",
    div("label", lane.dag_id ? breakable(taskName(lane)) : HIDDEN),
    div("plot", grid.map(({ at }) => el("hr", { ariaHidden: true, style: { left: percent(at, span) } })), links),
    verdict(lane, history),
  );
}

export function timeline(history, span, { several, filtered }) {
  const range = `${moment(span.since)} to ${moment(span.until)}`;
  const cut =
    history.complete_since > history.since &&
    `This span has more tasks than are read at once. For those before ${moment(history.complete_since)}, use ‹.`;
  const more =
    history.total > history.timelines.length &&
    `These are ${history.timelines.length} of ${count(history.total, "lock")}, those with skips first. The filter finds the others.`;
  const notes = [cut, more].filter(Boolean).map((text) => el("p", { className: "footnote" }, text));
  if (!history.timelines.length) {
    return [empty(filtered ? "No lock matches the filter" : "No task asked for a lock", `From ${range}.`), ...notes];
  }
  const grid = ticks(span);
  const labels = grid.map(({ at, label }) => el("span", { style: { left: percent(at, span) } }, label));
  const locks = history.timelines.map((lock) =>
    div(
      "lock",
      el("h3", {}, el("span", { className: "name" }, breakable(lock.name)), several && el("small", {}, lock.conn_id)),
      lock.lanes.map((lane) => laneRow(lane, lock, history, span, grid)),
    ),
  );
  return [div("lane axis", div("label", range), div("plot", labels)), ...locks, ...notes];
}

function showTip({ target }) {
  const [tip, link] = [$("#tip"), target.closest?.(".event")];
  tip.hidden = !link;
  if (!link) return;
  tip.replaceChildren(...link.ariaLabel.split("\n").map((line) => div("", line)));
  const { left, right, top } = link.getBoundingClientRect();
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${Math.max(8, Math.min(room, (left + right - tip.offsetWidth) / 2))}px`;
  tip.style.top = `${scrollY + top - tip.offsetHeight - 6}px`;
}

for (const type of ["mouseover", "focusin"]) document.addEventListener(type, showTip);
for (const type of ["focusout", "resize"]) addEventListener(type, () => ($("#tip").hidden = true));
$("#timeline").addEventListener("keydown", (event) => {
  if (event.key === "Escape") $("#tip").hidden = true;
  const next = { ArrowLeft: event.target.previousElementSibling, ArrowRight: event.target.nextElementSibling }[event.key];
  if (next?.matches(".event")) next.focus();
});
