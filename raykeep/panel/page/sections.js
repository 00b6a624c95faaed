// The parts of the page that are text: each a function from the view to elements.

const heading = (title, ...rest) => h("div", { class: "bar" }, h("h2", null, title), rest);
const quiet = (text) => h("p", { class: "quiet" }, text);
const banner = (tone, title, ...lines) => h("div", { class: `banner ${tone}` },
  h("strong", null, badge(title, tone)), lines.filter(Boolean).map((line) => h(line.includes("\n") ? "pre" : "p", null, line)));

function more(name, shown, total) {
  return total > shown && h("button", { class: "more", "data-more": name, "data-key": "more" },
    `Show more (${count(total - shown)} left)`);
}

function banners(view, incidents) {
  const open = view.state === "running" ? incidents.filter((each) => each.outcome === "recovering") : [];
  const ending = view.ending && `${view.ending.summary} (${view.ending.cause})`;
  const isBad = TONES[view.state] === "bad";
  const failedSaves = new Map(view.actors.filter((each) => each.error).map((each) => [each.role, each.error]));
  return [
    (isBad || view.state === "stopped") && banner(isBad ? "bad" : "quiet",
      { failed: "The run failed", dead: "The run was killed", stopped: "The run was stopped" }[view.state],
      view.error ?? [ending, ...view.evidence].filter(Boolean).join("; "),
      isBad && !view.error && view.ending?.advice,
      view.steps != null && view.ending?.cause !== "diverged" && `The same command goes on after step ${count(view.step)}.`),
    view.divergence && view.state !== "failed" &&
      banner("warn", "Training is diverging", `Since step ${count(view.divergence.since)}, ${view.divergence.text}.`),
    view.mirror?.error && banner("warn", "The mirror is behind", `${view.mirror.uri} ${view.mirror.error}`),
    open.slice(0, 3).map((each) => banner("warn", "Recovering", headline(each))),
    Object.entries(view.waiting).map(([name, what]) => banner("warn", "Waiting", `${name} is waiting for ${what}.`)),
    [...failedSaves].slice(0, 3).map(([name, error]) => banner("warn", "A save failed", `${name}: ${error}`)),
    view.problems.slice(0, 3).map((problem) => banner("warn", "A record cannot be read", problem)),
  ];
}

function tiles(view, incidents) {
  const tile = (title, figure, note) => h("div", { class: "tile" }, h("dt", null, title),
    h("dd", { class: "figure" }, figure ?? "–"), h("dd", { class: "quiet" }, note));
  const [tone, verdict, reason] = outlook(view);
  const newest = view.checkpoints[0];
  const isStarting = view.state === "running" && !view.step && view.actors.every((each) => !each.doing);
  const share = view.useful_share == null ? null : `${(Math.floor(view.useful_share * 1000) / 10).toFixed(1)}%`;
  return [
    tile("State", badge(view.recovering ? "recovering" : isStarting ? "starting" : view.state),
      incidents.length ? plural(incidents.length, "incident") : "no incidents"),
    tile("Step", count(view.step), (view.steps == null ? "so far" : `of ${count(view.steps)} finished`)
      + (view.steps_lost ? `, ${count(view.steps_lost)} lost and done again` : "")),
    tile("Time left", duration(view.seconds_left || null), view.step_seconds ? `${duration(view.step_seconds)} a step` : "no step yet"),
    tile("Useful time", share, share && `deaths ${duration(view.seconds_lost)}, saves ${duration(view.seconds_held)}`),
    tile("Newest checkpoint", newest && `step ${count(newest.step)}`, newest
      ? `${newest.actor}, ${view.isLive ? `${duration(Math.max(view.now - newest.time - newest.seconds, 1))} ago` : clock(newest.time)}`
      : "none yet"),
    tile("Memory", tone === "quiet" ? verdict : badge(verdict, tone), reason),
  ];
}

const headline = (each) =>
  `${[each.actor, "died", each.step == null ? "" : `at step ${count(each.step)}`, each.doing].filter(Boolean).join(" ")}: ${each.summary}`;

const folded = (title, text) => text && h("details", null, h("summary", null, title), h("pre", { tabindex: 0 }, text));

function incidentList(view, incidents, shown) {
  const item = (each, index) => h("details", { class: "incident", "data-key": each.id, open: index === 0 },
    h("summary", null,
      h("span", { class: "side" }, badge(each.outcome), h("span", { class: "quiet" }, ` · ${clock(each.time)}`)),
      h("strong", null, headline(each)), " ", h("code", null, each.cause)),
    facts([
      ["Evidence", each.evidence.join("; ")],
      ["Check", each.check && badge(each.check)],
      ["Done", each.done],
      ["Steps lost", each.steps_lost ? count(each.steps_lost) : null],
      ["Time lost", duration(each.seconds_lost + (each.outcome === "recovering" && view.isLive ? Math.max(view.now - each.time, 0) : 0))],
      ["Advice", each.advice],
      ["Last output", folded("Show", each.stderr)],
      ["Stacks", folded("Show", each.stacks)],
    ]));
  const warning = (each) => h("div", { class: "incident", "data-key": `w${each.time}` },
    badge("warning", "warn"), h("span", { class: "quiet" }, each.step == null ? " " : ` at step ${count(each.step)} `),
    each.text, folded("Stacks", each.stacks));
  const causes = Object.entries(view.causes).map(([cause, n]) => `${cause} ${count(n)}`).join(", ");
  return [
    heading("Incidents", h("span", { class: "quiet" }, causes)),
    h("div", null, incidents.length ? incidents.slice(0, shown.incidents).map(item) : quiet("Nothing has died.")),
    h("div", null, more("incidents", shown.incidents, incidents.length)),
    h("div", null, view.warnings.slice(0, shown.warnings).map(warning)),
    h("div", null, more("warnings", shown.warnings, view.warnings.length)),
  ];
}

function linksTo(actor) {
  const link = (text, route) =>
    h("a", { href: `../#/${route}`, target: "_top", "aria-label": `${text} of ${actor.name}` }, text);
  const fileName = `worker-${actor.worker_id}-${actor.actor_id.slice(-8)}-${actor.pid}.err`;
  return [
    link("Actor", `actors/${encodeURIComponent(actor.actor_id)}`),
    actor.worker_id && link("Logs", `logs/viewer?${new URLSearchParams({ nodeId: actor.node_id, fileName })}`),
  ];
}

function actorTable(view, shown) {
  if (!view.actors.length) return [heading("Actors"), quiet("There is no kept actor yet.")];
  // What needs a look comes first, so that it is not behind "Show more".
  const isCalm = (each) => view.actors.length <= shown.actors || ["ready", "ended"].includes(each.state);
  const actors = [...view.actors].sort((a, b) =>
    isCalm(a) - isCalm(b) || (a.role === "watchdog") - (b.role === "watchdog") || a.role.localeCompare(b.role) || a.rank - b.rank);
  const memory = (each) => each.host && h("button",
    { class: "link", "data-chart": each.name, "data-host": each.host, title: "Show in the chart" }, amount(each.memory) ?? "chart");
  const columns = [
    ["Role", (each) => each.role],
    ["Rank", (each) => each.rank, "number"],
    ["State", (each) => badge(each.state)],
    ["Call in flight", (each) => each.doing && `${each.doing.replace(/^in /, "")}, ${duration(view.now - each.since)}`],
    ["Node", (each) => each.host],
    ["PID", (each) => each.pid, "number"],
    ["Restarts", (each) => each.restarts, "number"],
    ["Memory", memory, "number"],
    actors.some((each) => each.gpu_memory) && ["GPU memory", (each) => amount(each.gpu_memory), "number"],
    view.has_ray && ["In Ray", linksTo],
  ];
  return [
    heading("Actors"),
    table("Actors", columns.filter(Boolean), actors.slice(0, shown.actors), (each) => each.name),
    more("actors", shown.actors, actors.length),
  ];
}

function snapshotTable(view) {
  const reasons = (each) => [
    ...each.names,
    ...Object.entries(each.scores).map(([name, value]) => `${name} ${short(value)}`),
    each.periodic && "periodic",
    each.last_healthy && "the last healthy",
  ].filter(Boolean).join(", ") || "recent";
  const columns = [["Step", (each) => count(each.step), "number"], ["Kept as", reasons]];
  const mirror = view.mirror && `${view.mirror.uri} has ${view.mirror.step == null ? "no current one" : `step ${count(view.mirror.step)}`}`;
  return [
    heading("Snapshots", mirror && h("span", { class: "quiet" }, mirror)),
    view.snapshots.length ? table("Snapshots", columns, [...view.snapshots].reverse(), (each) => each.step) : quiet("None yet."),
    view.course.length > 0 && facts(view.course.map((each) => [`After step ${count(each.step)}`, each.text])),
  ];
}

function checkpointTable(view, shown) {
  if (!view.checkpoints.length) return [heading("Checkpoints"), quiet("Nothing has been saved yet.")];
  const columns = [
    ["Actor", (each) => each.actor],
    ["Step", (each) => count(each.step), "number"],
    ["Begun", (each) => clock(each.time)],
    ["Size", (each) => amount(each.size), "number"],
    ["Time taken", (each) => duration(each.seconds), "number"],
    ["Calls waited", (each) => duration(each.held_seconds), "number"],
    ["Peak memory", (each) => `${amount(each.peak_memory)} (+${amount(each.peak_memory - each.memory_before)})`, "number"],
    ["On disk", (each) => (each.kept ? "kept" : "replaced")],
  ];
  return [
    heading("Checkpoints", h("span", { class: "quiet" }, `${plural(view.saves, "save")} in all`)),
    table("Checkpoints", columns, view.checkpoints.slice(0, shown.checkpoints), (each) => `${each.actor} ${each.time}`),
    more("checkpoints", shown.checkpoints, view.checkpoints.length),
  ];
}

function settings(view) {
  const listed = (title, values) => h("details", null, h("summary", null, h("h2", null, title)),
    Object.keys(values).length
      ? facts(Object.entries(values).map(([name, v]) => [name, typeof v === "string" ? v : JSON.stringify(v)]))
      : quiet("None."));
  return [listed("Last logged values", view.values), listed("Config", view.config)];
}
