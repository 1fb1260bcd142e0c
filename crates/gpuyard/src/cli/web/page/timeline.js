// Each GPU's past, present and estimated future.

import { beneficiary, choices, colour, date, endedOn, h, jobLink, jobName, knownServers, latest, unknownServers } from "./common.js";

const HOUR = 3600_000;
// How far back and ahead each reaches, and the step of its axis, in hours.
const SPANS = new Map([
  ["hours", { name: "3 hours", back: 1, ahead: 2, step: 0.5 }],
  ["day", { name: "24 hours", back: 8, ahead: 16, step: 4 }],
  ["week", { name: "8 days", back: 24, ahead: 168, step: 24 }],
  ["month", { name: "5 weeks", back: 24, ahead: 816, step: 168 }],
]);
const MOST_LANES = 4;
const clock = new Intl.DateTimeFormat(undefined, { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const day = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

export function timeline(choice) {
  if (!SPANS.has(choice)) choice = "day";
  const span = SPANS.get(choice);
  const now = Date.now();
  const [from, until] = [now - span.back * HOUR, now + span.ahead * HOUR];
  const at = (moment) => Math.max(0, Math.min(100, ((moment - from) / (until - from)) * 100));
  const view = { now, from, until, at, span };
  const keys = [["past", "ran"], ["future", "estimated"], ["open", "end unknown"], ["reservation", "reserved"], ["load", "how busy"]];
  return [
    h(
      "div.toolbar",
      choices([...SPANS].map(([key, { name }]) => [name, `#timeline/${key}`]), `#timeline/${choice}`),
      h("div.legend", keys.map(([kind, text]) => h("span", h(`i.${kind}`), text))),
    ),
    h("div", unknownServers()),
    knownServers().map((server) => section(server, view)),
  ];
}

function axis({ from, until, at, span, now }) {
  const ticks = [];
  for (let tick = new Date(from).setHours(0, 0, 0, 0); tick < until; tick += span.step * HOUR) {
    const isClear = at(tick) > 3 && at(tick) < 96 && Math.abs(at(tick) - at(now)) > 7;
    if (isClear) ticks.push(h("span", { style: `left: ${at(tick).toFixed(1)}%;` }, (span.step < 24 ? clock : day).format(tick)));
  }
  return h("div.axis", ticks, h("b", { style: `left: ${at(now).toFixed(1)}%;` }, "now"));
}

function section(server, view) {
  const jobs = [...endedOn(server), ...server.board.jobs].filter((job) => job.start !== null);
  const history = latest(`${server.position}/history`, 120).value;
  const indexes = [...new Set(server.board.gpus.map((gpu) => gpu.index))];
  const unplaced = server.board.queued - jobs.filter((job) => job.state === "queued").length;
  return h(
    "section",
    h("h2", server.name, unplaced > 0 && h("small", `${unplaced} more waiting, with no start shown`)),
    h("div.card.timeline", h("span"), axis(view), indexes.map((index) => [h("span.faint", `GPU ${index}`), track(server, index, jobs, history, view)])),
  );
}

function track(server, index, jobs, history, view) {
  const place = (start, end) => `left: ${view.at(start).toFixed(2)}%; width: ${(view.at(end) - view.at(start)).toFixed(2)}%;`;
  const reservations = server.board.reservations.filter(({ gpus, from_ms }) => gpus.includes(index) && from_ms < view.until);
  const stays = inLanes(staysOn(server, index, jobs, view.now).filter((stay) => stay.end > view.from && stay.start < view.until));
  const lanes = Math.max(1, ...stays.map((stay) => stay.lane + 1));
  const bar = ({ start, end, lane, isOpen, user, label, title, href }) => {
    const done = Math.max(0, Math.min(1, (view.at(view.now) - view.at(start)) / (view.at(end) - view.at(start) || 1)));
    const style = `${place(start, end)} ${colour(user)} --lane: ${lane}; --done: ${(done * 100).toFixed(1)}%;`;
    return h(`a.stay.${isOpen ? "open" : ""}`, { href, title, style }, h("span", label));
  };
  const reserved = (reservation) => {
    const title = `Reserved for ${beneficiary(reservation)}, ${date(reservation.from_ms)} to ${date(reservation.until_ms)}`;
    return h("div.reservation", { style: place(reservation.from_ms, reservation.until_ms), title }, h("span", `for ${beneficiary(reservation)}`));
  };
  return h("div.track", { style: `--lanes: ${lanes}; --now: ${view.at(view.now).toFixed(1)}%;` }, load(history, index, view), reservations.map(reserved), stays.map(bar));
}

function staysOn(server, index, jobs, now) {
  const stays = jobs.filter((job) => job.gpus.includes(index)).map((job) => {
    const kind = job.state === "queued" ? "will probably run" : job.state;
    return {
      start: job.start,
      end: job.end ?? Infinity,
      isOpen: job.end === null,
      user: job.user,
      label: `${job.user} ${job.name}`,
      title: `${jobName(server, job.id)} ${job.name} (${job.user}), ${kind}: ${date(job.start)} to ${job.end ? date(job.end) : "an unknown end"}`,
      href: jobLink(server, job.id),
    };
  });
  const holders = server.board.gpus.filter((gpu) => gpu.index === index).flatMap((gpu) => gpu.holders);
  for (const { since, user, name } of holders.filter((who) => who.job === null)) {
    const label = `${user ?? "unknown"} ${name ?? ""} (outside)`;
    stays.push({ start: since ?? now, end: Infinity, isOpen: true, user, label, title: label });
  }
  return stays;
}

/** Stays that overlap go one above the other. Beyond the last lane, they share it. */
function inLanes(stays) {
  const ends = [];
  for (const stay of stays.sort((one, other) => one.start - other.start)) {
    const free = ends.findIndex((end) => end <= stay.start + 1000);
    stay.lane = free >= 0 ? free : Math.min(ends.length, MOST_LANES - 1);
    ends[stay.lane] = Math.max(ends[stay.lane] ?? 0, stay.end);
  }
  return stays;
}

function load(history, index, { at, from }) {
  const steps = history?.busy_percent[index] ?? [];
  const edge = (step) => history.from_ms + ((history.until_ms - history.from_ms) * step) / steps.length;
  const column = (busy, step) =>
    busy && edge(step + 1) > from ? `M${at(edge(step)).toFixed(2)} 100v-${busy}H${at(edge(step + 1)).toFixed(2)}V100z` : "";
  return h("svg.load", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, h("path", { d: steps.map(column).join("") }));
}
