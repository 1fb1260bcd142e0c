// Every server's GPUs, and who holds them.

import { beneficiary, colour, date, h, jobLink, knownServers, percent, size, unknownServers } from "./common.js";

const MOST_HOLDERS = 4;

const isFree = (server, gpu) =>
  !gpu.holders.length && !gpu.booked && !gpu.is_faulty && !(reservationOf(server, gpu)?.from_ms <= Date.now());

function reservationOf(server, gpu) {
  const all = server.board.reservations.filter((reservation) => reservation.gpus.includes(gpu.index));
  return all.sort((one, other) => one.from_ms - other.from_ms)[0];
}

export function gpus() {
  const servers = knownServers();
  const all = servers.flatMap((server) => server.board.gpus.map((gpu) => ({ server, gpu })));
  const measured = all.map(({ gpu }) => gpu.busy).filter((busy) => busy !== null);
  const count = (figure) => servers.reduce((sum, { board }) => sum + figure(board), 0);
  const figures = [
    [`${all.filter(({ server, gpu }) => isFree(server, gpu)).length} of ${all.length}`, "GPUs free"],
    [percent(measured.length ? measured.reduce((sum, busy) => sum + busy) / measured.length : null), "busy"],
    [count((board) => board.jobs.filter((job) => job.state === "running").length), "running"],
    [count((board) => board.queued), "waiting"],
  ];
  return [
    h("div.figures", servers.length > 0 && figures.map(([value, name]) => h("div.card", h("b", value), h("span", name)))),
    h("div", unknownServers()),
    servers.map(section),
  ];
}

function section(server) {
  const { gpus, problem, queued } = server.board;
  const models = [...new Set(gpus.map((gpu) => gpu.model).filter(Boolean))];
  const about = [gpus.length ? models.join(", ") : "no GPU", queued > 0 && `${queued} waiting`].filter(Boolean);
  return h(
    "section",
    h("h2", server.name, h("small", about.join(" · "))),
    h("div", problem && h("p.notice.bad", problem)),
    h("div.gpus", gpus.map((gpu) => card(server, gpu, models.length > 1))),
  );
}

function card(server, gpu, showsModel) {
  const width = (part) => `width: ${Math.min(100, part * 100 || 0).toFixed(1)}%;`;
  const reservation = reservationOf(server, gpu);
  const hasBegun = reservation?.from_ms <= Date.now();
  const more = gpu.holders.length - MOST_HOLDERS;
  return h(
    `div.card.gpu.${gpu.is_faulty ? "faulty" : ""}`,
    h("h3", `GPU ${gpu.label}`, showsModel && h("small", gpu.model), isFree(server, gpu) && h("span.badge.succeeded", "free")),
    h(
      "div.meters",
      [h("span", "busy"), h("div.meter", h("i.busy", { style: width(gpu.busy / 100) })), h("span", percent(gpu.busy))],
      h("span", "memory"),
      h("div.meter", { title: `${size(gpu.booked)} booked` }, h("i.booked", { style: width(gpu.booked / gpu.total) }), h("i.used", { style: width(gpu.used / gpu.total) })),
      h("span", `${size(gpu.used)}/${size(gpu.total)}`),
    ),
    gpu.holders.slice(0, MOST_HOLDERS).map((who) => holder(server, who)),
    more > 0 && h("p.faint", `and ${more} more`),
    gpu.trouble && h(`p.${gpu.is_faulty ? "bad" : "warning"}`, gpu.trouble),
    reservation &&
      h("p.reserved", `reserved for ${beneficiary(reservation)} ${hasBegun ? "until" : "from"} ${date(hasBegun ? reservation.until_ms : reservation.from_ms)}`),
  );
}

function holder(server, who) {
  const job = server.board.jobs.find((job) => job.id === who.job);
  const name = who.job === null ? `${who.name ?? "a process"} (outside)` : job?.name || `job ${who.job}`;
  const href = who.job === null ? null : jobLink(server, who.job);
  return h("a.holder", { href, style: colour(who.user) }, h("b", who.user ?? "unknown"), h("span", name), h("small", size(who.used)));
}
