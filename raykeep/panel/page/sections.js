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
  const open = view.state === "running" && !view.isStale ? incidents.filter((each) => each.outcome === "recovering") : [];
  const ending = view.ending && `${view.ending.summary} (${view.ending.cause})`;
  const isBad = TONES[view.state] === "bad";
  const failedSaves = new Map(view.actors.filter((each) => each.error).map((each) => [each.role, each.error]));
  return [
    (isBad || view.state === "stopped") && banner(isBad ? "bad" : "quiet",
      { failed: "The run failed", dead: "The run was killed", stopped: "The run was stopped" }[view.state],
      view.error ?? [ending, ...view.evidence].filter(Boolean).join("; "),
      isBad && !view.error && view.ending?.advice,
      view.steps != null && !view.guard && view.ending?.cause !== "diverged" && `The same command goes on after step ${count(view.step)}.`,
      view.training && `The same command goes on ${view.training.saved ? `after step ${count(view.training.saved)}` : "from its beginning"}.`),
    condition(view) === "not_responding" && banner("warn", "Not responding",
      `It has given no sign of life for ${duration(view.now - view.alive_at)}. It may be suspended or frozen.`),
    condition(view) === "no_progress" && banner("warn", "No progress",
      `No step has ended for ${duration(view.now - view.last_step_at)}. The longest of the recent waits for one was ${duration(view.longest_step)}.`),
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
  const state = condition(view);
  const when = (time) => (view.state === "running" && !stored ? `${duration(Math.max(view.clock - time, 1))} ago` : clock(time));
  const share = view.useful_share == null ? null : `${(Math.floor(view.useful_share * 1000) / 10).toFixed(1)}%`;
  const isFromOutput = view.guard && !view.training;
  const isUnseen = isFromOutput && !view.step;
  const total = view.steps == null ? "so far" : `of ${count(view.steps)}${isFromOutput ? "" : " finished"}`;
  const hasPace = ["running", "recovering"].includes(state);
  const first = [
    tile("State", badge(state), state === "unknown" ? `last seen ${clock(view.now)}`
      : incidents.length ? plural(incidents.length, "incident") : "no incidents"),
    tile("Step", isUnseen ? null : count(view.step), isUnseen ? "none in its output" : total
      + (view.training?.of > 1 ? ` in training ${view.training.number}` : "")
      + (view.steps_lost ? `, ${count(view.steps_lost)} lost and done again` : "")
      + (view.last_step_at ? `; last step ${when(view.last_step_at)}` : "")),
    tile("Time left", duration((hasPace && view.seconds_left) || null),
      view.step_seconds ? `${duration(view.step_seconds)} a step` : view.step ? "no pace yet" : "no step yet"),
  ];
  const memory = tile("Memory", tone === "quiet" ? verdict : badge(verdict, tone), reason);
  if (view.training) {
    const { level, saved, durable } = view.training;
    const place = level !== "Steps" ? "the trainer's own checkpoint"
      : durable == null ? "no state in the run folder" : `step ${count(durable)} is in the run folder`;
    return [first, tile("Saved", saved ? `step ${count(saved)}` : "no step", `level ${level}${saved || level === "Steps" ? `; ${place}` : ""}`),
      tile("Time lost", duration(view.seconds_lost), plural(view.guard?.restarts ?? 0, "restart")), memory];
  }
  if (view.guard) {
    const { restarts, exit_status: status, output_at: printed } = view.guard;
    return [first, tile("Restarts", count(restarts), status != null && `exit status ${status}`),
      tile("Last output", printed && when(printed)), memory];
  }
  return [
    first,
    tile("Useful time", share, share && `deaths ${duration(view.seconds_lost)}, saves ${duration(view.seconds_held)}`),
    tile("Newest checkpoint", newest && `step ${count(newest.step)}`, newest
      ? `${newest.actor}, ${when(newest.time + newest.seconds)}`
      : "none yet"),
    memory,
  ];
}

const headline = (each) =>
  `${[each.actor, "died", each.step == null ? "" : `at step ${count(each.step)}`, each.doing].filter(Boolean).join(" ")}: ${each.summary}`;

const folded = (title, text) => text && h("details", null, h("summary", null, title), h("pre", { tabindex: 0 }, text));

function incidentList(view, incidents, shown) {
  // An incident that was open when the run ended is closed only by the next launch.
  const outcome = (each) => (each.outcome !== "recovering" ? each.outcome
    : view.state !== "running" ? "not_recovered" : view.isStale ? "unknown" : each.outcome);
  const item = (each, index) => h("details", { class: "incident", "data-key": each.id, open: index === 0 },
    h("summary", null,
      h("span", { class: "side" }, badge(outcome(each)), h("span", { class: "quiet" }, ` · ${clock(each.time)}`)),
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
  return [
    link("Actor", `actors/${encodeURIComponent(actor.actor_id)}`),
    actor.log_file && link("Logs", `logs/viewer?${new URLSearchParams({ nodeId: actor.node_id, fileName: actor.log_file })}`),
  ];
}

const chartButton = (name, host, bytes) => h("button",
  { class: "link", "data-chart": name, "data-host": host, title: "Show in the chart" }, amount(bytes) ?? "chart");

function processTable(view, shown) {
  const { command, log, level, nodes, processes } = view.guard;
  const columns = [
    ["Process", (each) => each.name],
    ["Rank", (each) => each.rank, "number"],
    ["PID", (each) => each.pid, "number"],
    ["Memory", (each) => chartButton(each.name, view.host, each.memory), "number"],
  ];
  return [
    heading("The job"),
    facts([["Command", h("code", null, command)], ["Level", level], ["Output", log],
      ...nodes.map((each) => [`Node ${each.node}`, `${each.host}: ${each.state}${each.log === log ? "; this page has its processes and memory" : ""}`])]),
    processes.length > 0 && table("Processes", columns, processes.slice(0, shown.actors), (each) => each.pid),
    more("actors", shown.actors, processes.length),
  ];
}

function actorTable(view, shown) {
  if (!view.actors.length) return [heading("Actors"), quiet("There is no kept actor yet.")];
  // What needs a look comes first, so that it is not behind "Show more".
  const isCalm = (each) => view.actors.length <= shown.actors || ["ready", "ended"].includes(each.state);
  const actors = [...view.actors].sort((a, b) =>
    isCalm(a) - isCalm(b) || (a.role === "watchdog") - (b.role === "watchdog") || a.role.localeCompare(b.role) || a.rank - b.rank);
  const memory = (each) => each.host && chartButton(each.name, each.host, each.memory);
  const columns = [
    ["Role", (each) => each.role],
    ["Rank", (each) => each.rank, "number"],
    ["State", (each) => badge(view.isStale && view.state === "running" ? "unknown" : each.state)],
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
  // A row's `step` counts from 0, and every figure on this page from 1.
  const logged = Object.entries(view.values).map(([name, v]) =>
    [name, v === null ? NO_NUMBER : name === "step" && Number.isInteger(v) ? v + 1 : v]);
  return [listed("Last logged values", Object.fromEntries(logged)), listed("Config", view.config)];
}
