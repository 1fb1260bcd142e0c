// What runs, what waits and why, and what has lately ended.

import { actions, badge, choices, colour, duration, endedOn, h, jobLink, jobName, knownServers, lab, percent, size, unknownServers } from "./common.js";

const MOST_ENDED = 30;

export function jobs(choice) {
  const servers = knownServers();
  const isShown = ({ job }) => choice !== "mine" || job.is_mine;
  const on = (jobsOf) => servers.flatMap((server) => jobsOf(server).map((job) => ({ server, job }))).filter(isShown);
  const live = on((server) => server.board.jobs);
  const waiting = live.filter(({ job }) => job.state === "queued");
  const ended = on(endedOn).sort((one, other) => other.job.end - one.job.end);
  const unlisted = servers.reduce((sum, { board }) => sum + board.queued - board.jobs.filter((job) => job.state === "queued").length, 0);
  return [
    h("div.toolbar", !lab.isReadOnly && choices([["Everybody's", "#jobs"], ["Mine", "#jobs/mine"]], choice === "mine" ? "#jobs/mine" : "#jobs")),
    h("div", unknownServers()),
    list("Running", live.filter(({ job }) => job.state !== "queued"), "Nothing runs."),
    list("Waiting", waiting, "Nothing waits.", unlisted > 0 && `and ${unlisted} more further back in the queue`),
    list("Ended", ended.slice(0, MOST_ENDED), "Nothing has ended yet."),
  ];
}

function list(title, rows, nothing, remark) {
  return h("section", h("h2", title, h("small", remark || "")), h("div.card.jobs", rows.length ? rows.map(row) : h("p.faint", nothing)));
}

function figures(job) {
  const now = Date.now();
  const gpus = job.gpus.length > 0 && `GPU ${job.gpus.join(",")}`;
  if (job.state === "queued") {
    const start = job.start !== null && `starts in about ${duration(job.start - now)}`;
    return [`waited ${duration(now - job.submitted)}`, start];
  }
  if (["running", "moving", "suspended"].includes(job.state)) {
    const memory = job.used !== null && size(job.used) + (job.booked ? `/${size(job.booked)}` : "");
    return [gpus, memory, job.busy !== null && percent(job.busy), job.start !== null && duration(now - job.start)];
  }
  return [job.start !== null && `ran ${duration(job.end - job.start)}`, `${duration(now - job.end)} ago`];
}

function row({ server, job }) {
  return h(
    "div.job",
    { "data-id": jobName(server, job.id) },
    h("a.name", { href: jobLink(server, job.id) }, h("span.faint", jobName(server, job.id)), " ", h("b", job.name)),
    h("span.holder", { style: colour(job.user) }, h("span", job.user)),
    h("span.state", badge(job)),
    h("span.numbers", figures(job).filter(Boolean).join(" · ")),
    h("span.actions", actions(server, job)),
    h(`p.note.${job.is_warning ? "warning" : "faint"}`, job.note),
  );
}
