// One job: its figures, its phase report and its live log.

import { actions, badge, duration, h, jobName, lab, latest, percent, pieces, size } from "./common.js";

const MOST_LINES = 2000;
const LONGEST_LINE = 10_000;
const CONTROLS = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069]/g;
const PHASES = { data: "DataLoading", compute: "GpuCompute", comms: "NcclCollective", optimizer: "OptimizerStep", other: "Unknown" };

let log = null;

export function leaveJob() {
  log?.reading.abort();
  log = null;
}

/** A progress bar is left as its last state. */
function asShown(line) {
  return (line.split("\r").findLast(Boolean) ?? "").replace(CONTROLS, "");
}

async function followLog(path, key) {
  leaveJob();
  const own = (log = { key, lines: [], open: "", reading: new AbortController() });
  try {
    for await (const piece of pieces(`${path}/log`, own.reading.signal)) {
      const lines = (own.open + piece).split("\n");
      own.open = lines.pop().slice(-LONGEST_LINE);
      own.lines = own.lines.concat(lines.slice(-MOST_LINES).map((line) => asShown(line).slice(0, LONGEST_LINE))).slice(-MOST_LINES);
      lab.redraw();
    }
  } catch {
    // The next draw opens it again.
    setTimeout(() => (own.key = null), 2000);
  }
}

export function job(position, id) {
  const server = lab.servers[position];
  if (!server || !/^\d+$/.test(id) || lab.isReadOnly) return h("p.notice", "There is no such job here.");
  const path = `${server.position}/jobs/${id}`;
  const live = server.board?.jobs.find((job) => job.id === +id);
  const { value, error } = latest(path, live ? 3 : 30, `${live?.state} ${live?.is_held}`);
  if (!value) return error && h("p.notice.bad", error);
  const job = live ?? value.job;
  // A rerun writes a new log.
  const key = `${path} ${job.submitted}`;
  if (value.has_log && log?.key !== key) followLog(path, key);
  const samples = server.samples.filter(({ jobs }) => jobs.has(job.id)).map(({ at, jobs }) => ({ at, ...jobs.get(job.id) }));
  const fields = value.fields.filter(([name]) => !["job", "name", "state"].includes(name));
  return [
    h("div.toolbar", h("h1", h("span.faint", jobName(server, job.id)), " ", job.name), badge(job), h("span.actions", actions(server, job))),
    h("div", error && h("p.notice.bad", error), job.note && (job.is_warning || job.state !== "running") && job.state !== "succeeded" && h("p.notice", job.note)),
    h("div.charts", samples.length > 0 && [chart("GPU memory", samples, "used", size, job.booked), chart("GPU busy", samples, "busy", percent, 100)]),
    h("section", value.report?.steps > 0 && report(value.report)),
    h("section", value.has_log && [h("h2", "Log"), h("div.card.log", h("pre", [...log.lines, asShown(log.open)].join("\n").trimEnd() || "It has printed nothing."))]),
    h("section", h("h2", "Details"), h("dl.card", fields.map(([name, text]) => [h("dt", name), h("dd", text)]))),
  ];
}

function chart(title, samples, field, format, full) {
  const known = samples.filter((sample) => sample[field] !== null);
  const end = samples.at(-1).at;
  const span = Math.max(end - samples[0].at, 30_000);
  const top = Math.max(full ?? 0, 1, ...known.map((sample) => sample[field])) * 1.05;
  const x = (sample) => (100 - ((end - sample.at) / span) * 100).toFixed(2);
  const line = known.map((sample) => `${x(sample)} ${(100 - (sample[field] / top) * 100).toFixed(1)}`).join("L");
  const paths = known.length > 0 && [h("path.area", { d: `M${x(known[0])} 100L${line}V100z` }), h("path.line", { d: `M${line}` })];
  return h(
    `div.card.chart.${field}`,
    h("h3", title, h("small", `last ${duration(span)}`), h("b", format(samples.at(-1)[field]))),
    h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title }, paths),
  );
}

function report({ verdict, evidence, advice, steps, steps_per_second, phases, gpu_phases }) {
  const rate = steps_per_second ? `, ${+steps_per_second.toPrecision(3)} a second` : "";
  const bar = (title, times) => {
    const parts = Object.entries(PHASES).map(([phase, key]) => [phase, times[key]]);
    const total = parts.reduce((sum, [, time]) => sum + time, 0);
    const shares = parts.map(([phase, time]) => [phase, (time / total) * 100]).filter(([, share]) => share >= 0.5);
    return [
      h("p.faint", `${title}: ${shares.map(([phase, share]) => `${phase} ${percent(share)}`).join(", ")}`),
      h("div.phases", shares.map(([phase, share]) => h(`span.${phase}`, { style: `width: ${share.toFixed(1)}%;` }, share > 18 && phase))),
    ];
  };
  return [
    h("h2", "Where its time goes", h("small", `${steps} steps${rate}`)),
    h("div.card.report", h("h3", verdict.replaceAll("_", " ")), h("p", evidence), advice && h("p.advice", advice), bar("Host", phases), gpu_phases && bar("GPU", gpu_phases)),
  ];
}
