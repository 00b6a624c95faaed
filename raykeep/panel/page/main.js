// Fetches the view, or takes the one that is in the file, and keeps the page up to date with it.

const PAUSE = 500; // ms between refreshes, unless an answer takes long
const HIDDEN_PAUSE = 20000; // a tab in the background still shows the state in its title
const STALE = 10000; // ms without an answer, after which the state is not known
const stored = JSON.parse(byId("data").textContent);
const wishes = { run: "", metric: "", host: "", actor: "", last: "" };
const shown = { incidents: 5, warnings: 3, actors: 32, checkpoints: 6 };
const known = new Map();
let view = null;
let incidents = [];
let timer = null;
let asked = 0;
let answeredAt = 0;
let waitingSince = null;

function take(answer) {
  if (answer.all_incidents) known.clear();
  if (answer.all_incidents || answer.incidents.length) {
    for (const each of answer.incidents) known.set(each.id, each);
    incidents = [...known.values()].sort((a, b) => b.time - a.time);
  }
  view = { ...answer, isLive: !stored && answer.state === "running", isStale: false };
  answeredAt = Date.now();
  render();
}

function render() {
  if (!view) return;
  byId("run").hidden = false;
  view.clock = view.now + (stored ? 0 : (Date.now() - answeredAt) / 1000); // the server's, which may differ from ours
  const metric = stored && wishes.metric ? wishes.metric : view.metric;
  const host = stored && wishes.host ? wishes.host : view.host;
  const options = (names) => names.map((name) => [name, name]);
  const memory = new Map(view.memory).get(host);
  const neighbours = new Set([
    ...view.actors.filter((each) => each.host === host).map((each) => each.name),
    ...(memory?.names ?? []),
  ]);
  const span = period(view, incidents, memory, Number(wishes.last));
  document.title = `raykeep: ${condition(view).replace("_", " ")}, step ${count(view.step)}`;
  for (const part of document.querySelectorAll(".of-a-run")) part.hidden = Boolean(view.guard);
  const hasMetrics = !view.guard || Boolean(view.training?.has_metrics);
  for (const part of document.querySelectorAll(".of-metrics")) part.hidden = !hasMetrics;
  show("runs", view.runs?.length > 1 ? choice("Run", "run", view.runs, view.run) : view.path,
    stored && `, as of ${clock(view.now)}`);
  show("banners", banners(view, incidents));
  show("tiles", tiles(view, incidents));
  show("curve-head", h("h2", { title: metric }, !metric || metric === "reward" ? "Reward" : metric),
    view.steps_a_point > 1 && h("span", { class: "quiet" }, `means of ${count(view.steps_a_point)} steps`),
    view.metrics.length > 1 && choice("Metric", "metric", options(view.metrics), metric));
  show("curve-key", missing(view, metric) && h("span", { class: "bad" }, `✕ ${missing(view, metric)}`));
  show("memory-head", h("h2", null, "Memory"),
    view.hosts.length > 1 && choice("Node", "host", options(view.hosts), host),
    memory && choice(view.guard ? "Process" : "Actor", "actor", [["", "all"], ...options([...neighbours])], wishes.actor));
  show("fast-tier", fastTier(view, host));
  show("timeline-head", h("h2", null, "Timeline"),
    view.saves > view.checkpoints.length && h("span", { class: "quiet" }, `with the last ${view.checkpoints.length} saves`),
    choice("Period, here and for memory", "last",
    [["", "whole run"], ["86400", "last day"], ["3600", "last hour"], ["120", "last 2 minutes"]], wishes.last));
  show("incidents", incidentList(view, incidents, shown));
  show("actors", (view.guard ? processTable : actorTable)(view, shown));
  show("snapshots", snapshotTable(view));
  show("checkpoints", checkpointTable(view, shown));
  show("settings", settings(view));
  if (hasMetrics) drawCurve(view, metric);
  drawMemory(view, incidents, host, wishes.actor, span);
  drawTimeline(view, incidents, span);
}

function withdraw(...notice) {
  view = null;
  byId("run").hidden = true;
  document.title = "raykeep";
  show("notice", notice);
}

function loseContact(reason) {
  show("notice", banner("warn", "No connection", reason, view &&
    `This is how it was at ${clock(view.now)}. If the run has ended: raykeep panel ${view.path}`));
  if (view) Object.assign(view, { isStale: true, isLive: false });
  render();
}

// A server that is frozen with its job neither answers nor refuses.
function watchTheWait() {
  if (waitingSince !== null && Date.now() - waitingSince > STALE) loseContact("The panel's server does not answer.");
}

async function refresh() {
  clearTimeout(timer);
  const [turn, began] = [++asked, performance.now()];
  const token = sessionStorage.getItem("raykeep-token");
  let pause = 4 * PAUSE;
  waitingSince ??= Date.now();
  try {
    const response = await fetch(`view?${new URLSearchParams({ ...wishes, seen: view?.seen ?? "" })}`, {
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      signal: AbortSignal.timeout(30000),
    });
    const text = await response.text();
    if (turn !== asked) return;
    waitingSince = null;
    byId("sign-in").hidden = ![401, 403].includes(response.status);
    if (!byId("sign-in").hidden) {
      sessionStorage.removeItem("raykeep-token");
      withdraw(text.includes("token is wrong") ? banner("bad", "Wrong token", text) : banner("warn", "Not signed in", text));
      return;
    }
    if (!response.ok) throw new Error(text.slice(0, 300));
    const answer = JSON.parse(text);
    if (answer.state) {
      show("notice");
      take(answer);
      pause = Math.min(Math.max(view.isLive ? PAUSE : pause, 4 * (performance.now() - began)), 2500);
    } else {
      show("runs", answer.runs.length > 1 && choice("Run", "run", answer.runs, answer.run));
      withdraw(answer.unreadable ? banner("bad", "The run cannot be read", answer.unreadable)
        : banner("quiet", "No run yet", "No raykeep run is on this cluster. One appears here when it starts."));
    }
  } catch (error) {
    if (turn !== asked) return;
    waitingSince = null;
    loseContact(`${error.message}.`);
  }
  timer = setTimeout(refresh, document.hidden ? HIDDEN_PAUSE : pause);
}

function wish(changes) {
  Object.assign(wishes, changes);
  render();
  if (!stored) refresh();
}

document.addEventListener("change", ({ target }) => {
  const name = target.dataset.wish;
  if (name) wish({ ...(name === "host" && { actor: "" }), [name]: target.value });
});
document.addEventListener("click", ({ target: { dataset } }) => {
  if (dataset?.more) {
    shown[dataset.more] *= 4;
    render();
  } else if (dataset?.chart) {
    wish({ host: dataset.host, actor: dataset.chart });
    byId("memory-head").querySelector("[data-wish=actor]")?.focus();
  }
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("raykeep-token", event.target.token.value.replace(/[^!-~]/g, "") || "?");
  event.target.reset();
  refresh();
});

// In Ray's dashboard the tab sets the theme. Alone, the system does.
const root = document.documentElement;
root.dataset.theme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
new MutationObserver(render).observe(root, { attributeFilter: ["data-theme"] });
addEventListener("resize", render);

function start() {
  // After "#", a token reaches no server's log. It is taken out of the address at once.
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem("raykeep-token", token);
    history.replaceState(null, "", location.pathname);
  }
  if (!document.hidden) refresh();
}

if (stored) {
  take(stored);
} else {
  addEventListener("hashchange", start);
  document.addEventListener("visibilitychange", start);
  setInterval(watchTheWait, 1000);
  start();
}
