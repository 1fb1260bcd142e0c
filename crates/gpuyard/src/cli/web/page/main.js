// Follows the board, and draws the screen that the address names.

import { h, lab, patch, pieces, request } from "./common.js";
import { gpus } from "./gpus.js";
import { job, leaveJob } from "./job.js";
import { jobs } from "./jobs.js";
import { timeline } from "./timeline.js";
import { usage } from "./usage.js";

const SCREENS = new Map(Object.entries({ gpus, timeline, jobs, job, usage }));
const UNKNOWN_AFTER = 5000;
const MOST_SAMPLES = 1000;

let isDrawDue = false;
let trouble = "";
let refusal = "";
let following = null;

function draw() {
  isDrawDue = false;
  for (const server of lab.servers) {
    if (Date.now() - server.heard > UNKNOWN_AFTER && (server.board || !server.unknown)) {
      Object.assign(server, { board: null, unknown: trouble || "it has not answered" });
    }
  }
  const [name, ...parameters] = location.hash.slice(1).split("/");
  const screen = SCREENS.get(name) ?? gpus;
  if (screen !== job) leaveJob();
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = SCREENS.get(link.hash.slice(1)) === (screen === job ? jobs : screen) ? "page" : null;
  }
  const status = document.querySelector("#status");
  status.textContent = trouble ? "not connected" : lab.isReadOnly ? "live, read-only" : "live";
  status.className = trouble ? "bad" : "good";
  const notices = h("div", [trouble, refusal].filter(Boolean).map((text) => h("p.notice.bad", { role: "alert" }, text)));
  patch(document.querySelector("main"), [notices, h("div", lab.servers.length > 0 && screen(...parameters))]);
}

lab.redraw = () => {
  if (!isDrawDue) requestAnimationFrame(draw);
  isDrawDue = true;
};

function take(message) {
  if (message.servers) {
    const fresh = (server, position) => ({ samples: [], ...lab.servers[position], ...server, position, heard: Date.now() });
    lab.servers = message.servers.map(fresh);
    lab.isReadOnly = message.is_read_only;
    trouble = "";
    return;
  }
  const server = lab.servers[message.server];
  Object.assign(server, { board: message.unknown ? null : message, unknown: message.unknown, heard: Date.now() });
  server.daemon = message.daemon ?? server.daemon;
  const running = message.jobs.filter((job) => job.state === "running");
  server.samples.push({ at: Date.now(), jobs: new Map(running.map((job) => [job.id, { used: job.used, busy: job.busy }])) });
  server.samples.splice(0, server.samples.length - MOST_SAMPLES);
}

async function follow(signal) {
  while (!signal.aborted) {
    try {
      let rest = "";
      for await (const piece of pieces("board", signal)) {
        const lines = (rest + piece).split("\n");
        rest = lines.pop();
        for (const line of lines) take(JSON.parse(line));
        lab.redraw();
      }
    } catch (error) {
      if (!signal.aborted) trouble = error instanceof TypeError ? "`gpuyard web` does not answer" : error.message;
    }
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

// A tab that nobody looks at costs the servers nothing, and takes none of the browser's six connections.
function followWhileVisible() {
  following?.abort();
  following = new AbortController();
  if (document.hidden) leaveJob();
  else follow(following.signal);
}

async function act({ target }) {
  const { action, path, job } = target.dataset ?? {};
  if (!action || (action === "cancel" && !confirm(`Cancel job ${job}?`))) return;
  refusal = "";
  await request(`${path}/${action}`, { method: "POST" }).catch((error) => (refusal = error.message));
  lab.redraw();
}

document.addEventListener("visibilitychange", followWhileVisible);
document.addEventListener("click", act);
addEventListener("hashchange", () => {
  refusal = "";
  lab.redraw();
});
setInterval(lab.redraw, 1000);
followWhileVisible();
