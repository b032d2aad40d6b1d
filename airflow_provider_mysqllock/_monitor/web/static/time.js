// Durations, and moments in the time zone that the user has chosen in Airflow. Times are Unix times.

import { timeZone } from "./airflow.js";
import { el } from "./dom.js";

let formatter;

export function readZone() {
  // Swedish writes a date and a time as Airflow does: 2026-04-01 09:00:00.
  formatter = new Intl.DateTimeFormat("sv", { timeZone: timeZone(), dateStyle: "short", timeStyle: "medium" });
}

export const zoneName = () => formatter.resolvedOptions().timeZone;
export const dateTime = (at) => formatter.format(at * 1000);

/** How many seconds the zone's clocks are ahead of UTC at that moment. */
export const offset = (at) => Date.parse(`${dateTime(at).replace(" ", "T")}Z`) / 1000 - Math.floor(at);

/** The time of day, with the date unless it is today's. */
export function moment(at) {
  const [date, time] = dateTime(at).split(" ");
  return date === dateTime(Date.now() / 1000).split(" ")[0] ? time : `${date} ${time}`;
}

export function duration(seconds) {
  const [s, min, h] = [1, 60, 3600].map((unit) => Math.floor(Math.max(0, seconds) / unit));
  if (h >= 48) return `${Math.floor(h / 24)} d ${h % 24} h`;
  if (h) return `${h} h ${min % 60} min`;
  return min ? `${min} min ${s % 60} s` : `${s} s`;
}

/** The time since a moment, which `tick` keeps up to date. */
export const elapsed = (since, prefix = "") => el("time", { data: { since, prefix } });
export const ago = (since) => el("time", { data: { since, ago: true } });

export function tick(now) {
  for (const time of document.querySelectorAll("time")) {
    const { since, prefix, ago } = time.dataset;
    const text = duration(now - since);
    time.textContent = ago ? `${text.split(" ", 2).join(" ")} ago` : prefix + text;
  }
}
