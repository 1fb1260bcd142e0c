// What the screens share. Names and logs reach the page only as text nodes.

const token = new URLSearchParams(location.search).get("token");
const SVG_TAGS = new Set(["svg", "path"]);
const HUES = [212, 28, 158, 275, 340, 188, 48, 100, 245, 5];

/** The servers, each with its latest board, and how to have the screen drawn again. */
export const lab = { servers: [], isReadOnly: false, redraw: () => {} };

/** Makes an element. Its name may have classes, as in "div.card". Children that are null or false are left out. */
export function h(name, ...contents) {
  const [tag, ...classes] = name.split(".");
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const content of contents.flat(Infinity)) {
    if (content === null || content === undefined || content === false) continue;
    if (content instanceof Node || typeof content !== "object") {
      node.append(content);
      continue;
    }
    for (const [key, value] of Object.entries(content)) setAttribute(node, key, value);
  }
  return node;
}

function setAttribute(node, name, value) {
  // The page's policy refuses a style attribute, but not this.
  if (name === "style") node.style.cssText = value;
  else if (value !== null && value !== undefined) node.setAttribute(name, value);
}

/** Changes only what differs, so that a click, a selection or the focus outlasts a redraw. */
export function patch(parent, wanted) {
  wanted.forEach((node, position) => {
    const old = parent.childNodes[position];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node instanceof Text) old.data === node.data || (old.data = node.data);
    else if (!old.isEqualNode(node)) {
      for (const name of old.getAttributeNames()) node.hasAttribute(name) || old.removeAttribute(name);
      for (const { name, value } of node.attributes) old.getAttribute(name) === value || setAttribute(old, name, value);
      patch(old, [...node.childNodes]);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export async function request(path, options = {}) {
  const response = await fetch(`api/${path}`, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/** Yields a response's text as it comes. */
export async function* pieces(path, signal) {
  const reader = (await request(path, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) yield piece.value;
}

const fetched = new Map();

/** The last answer from a path, as {value, error}. It is asked for again after `seconds`, or when `version` changes. */
export function latest(path, seconds, version = "") {
  if (!fetched.has(path)) fetched.set(path, { at: 0 });
  const entry = fetched.get(path);
  if (!entry.isLoading && (entry.version !== version || Date.now() - entry.at > seconds * 1000)) {
    Object.assign(entry, { isLoading: true, version });
    request(path)
      .then((response) => response.json())
      .then(
        (value) => Object.assign(entry, { value, error: null }),
        (error) => Object.assign(entry, { error: error.message }),
      )
      .finally(() => {
        Object.assign(entry, { isLoading: false, at: Date.now() });
        lab.redraw();
      });
  }
  return entry;
}

/** The jobs that have ended last. A server of the first release gives none. */
export function endedOn(server) {
  const live = server.board.jobs.map((job) => job.id).join();
  const ended = latest(`${server.position}/ended`, 5, live).value ?? [];
  return ended.filter((job) => !server.board.jobs.some((other) => other.id === job.id));
}

/** This machine is left out where it is also among the named servers, or has no GPU and no job. */
export function shownServers() {
  const named = lab.servers.filter((server) => server.is_named);
  const addsNothing = ({ board }) =>
    !board || !(board.gpus.length || board.jobs.length) || named.some((other) => other.daemon === board.daemon);
  return lab.servers.filter((server) => server.is_named || !named.length || !addsNothing(server));
}

export const knownServers = () => shownServers().filter((server) => server.board);

export const jobName = (server, id) => (server.is_named ? `${server.name}:${id}` : `${id}`);

export const jobLink = (server, id) => (lab.isReadOnly ? null : `#job/${server.position}/${id}`);

/** A user has one colour on every screen, and in every browser. */
export function colour(user) {
  const digest = [...(user ?? "")].reduce((sum, letter) => (sum * 33 + letter.codePointAt(0)) % 9973, 0);
  return `--hue: ${HUES[digest % HUES.length]};`;
}

export function size(bytes) {
  if (bytes === null || bytes === undefined) return "–";
  const gib = bytes / 2 ** 30;
  return gib >= 1 ? `${+gib.toFixed(gib < 10 ? 1 : 0)}G` : `${Math.round(gib * 1024)}M`;
}

export const percent = (value) => (value === null || value === undefined ? "–" : `${Math.round(value)}%`);

export function duration(milliseconds) {
  const seconds = Math.max(0, Math.round(milliseconds / 1000));
  if (seconds < 120) return `${seconds}s`;
  const minutes = Math.round(seconds / 60);
  if (minutes < 60) return `${minutes}m`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)}h${minutes % 60 ? ` ${minutes % 60}m` : ""}`;
  return `${Math.round(minutes / 1440)}d`;
}

const dateFormat = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
export const date = (moment) => dateFormat.format(moment);

export const beneficiary = (reservation) => reservation.user ?? `group ${reservation.group}`;

export const badge = (job) => h(`span.badge.${job.is_held ? "held" : job.state}`, job.is_held ? "held" : job.state);

/** A row of links, of which one is the present choice. Each is [text, address]. */
export function choices(links, present) {
  return h("div.choices", links.map(([text, href]) => h("a", { href, "aria-current": href === present ? "true" : null }, text)));
}

export function unknownServers() {
  const unknown = shownServers().filter((server) => !server.board && server.unknown);
  return unknown.map((server) => h("p.notice.bad", h("b", server.name), ` is unknown: ${server.unknown}`));
}

/** The buttons for one of the user's own jobs. */
export function actions(server, job) {
  if (lab.isReadOnly || !job.is_mine) return [];
  const names = {
    queued: [job.is_held ? "release" : "hold", "cancel"],
    failed: ["rerun"],
    lost: ["rerun"],
    cancelled: ["rerun"],
    succeeded: [],
  }[job.state] ?? ["cancel"];
  const about = { "data-path": `${server.position}/jobs/${job.id}`, "data-job": `${jobName(server, job.id)} (${job.name})` };
  return names.map((name) => h("button", { ...about, "data-action": name }, name[0].toUpperCase() + name.slice(1)));
}
