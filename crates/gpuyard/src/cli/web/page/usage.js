// Who has had how much of the GPUs.

import { choices, colour, duration, h, latest } from "./common.js";

const KINDS = ["user", "group", "project", "model", "day"];
const PERIODS = new Map([["1", "Day"], ["7", "Week"], ["30", "30 days"], ["365", "Year"]]);
const COLUMNS = ["GPU-hours", "Of capacity", "Outside", "Idle", "kWh", "Jobs", "Mean wait"];

export function usage(by, days) {
  if (!KINDS.includes(by)) by = "user";
  if (!PERIODS.has(days)) days = "30";
  const { value, error } = latest(`usage?by=${by}&days=${days}`, 60);
  const present = `#usage/${by}/${days}`;
  return [
    h(
      "div.toolbar",
      choices(KINDS.map((kind) => [kind[0].toUpperCase() + kind.slice(1), `#usage/${kind}/${days}`]), present),
      choices([...PERIODS].map(([period, name]) => [name, `#usage/${by}/${period}`]), present),
    ),
    h("div", [error, ...(value?.unknown ?? [])].filter(Boolean).map((text) => h("p.notice.bad", text))),
    value && h("div.card.wide", value.rows.length ? table(value.rows, by) : h("p.faint", "No use of a GPU was recorded in that time.")),
  ];
}

function table(rows, by) {
  const hours = (row) => row.gpu_hours + row.outside_gpu_hours;
  const most = Math.max(...rows.map(hours)) || 1;
  const figure = (value, unit = "") => (value === null ? "–" : value.toFixed(value < 10 && !unit ? 2 : 1) + unit);
  const line = (row) => {
    const wait = row.mean_wait_seconds === null ? "–" : duration(row.mean_wait_seconds * 1000);
    const cells = [figure(row.gpu_hours), figure(row.capacity_percent, "%"), ...[row.outside_gpu_hours, row.idle_gpu_hours, row.energy_kwh].map((value) => figure(value)), row.jobs ?? "–", wait];
    const style = `width: ${((hours(row) / most) * 100).toFixed(1)}%; ${colour(by === "day" ? "" : row.key)}`;
    return h("tr", h("th", h("span", row.key ?? "none"), h("div.share", { style })), cells.map((text) => h("td", text)));
  };
  return h("table", h("tr", h("th", by[0].toUpperCase() + by.slice(1)), COLUMNS.map((title) => h("th", title))), rows.map(line));
}
