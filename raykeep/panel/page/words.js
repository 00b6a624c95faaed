// Figures and states in words. Each state has a sign as well as a colour.

const MIB = 2 ** 20;
const NO_NUMBER = "NaN, infinite or None"; // all are stored as null
const count = (n) => n.toLocaleString("en-US");
const plural = (n, word) => `${count(n)} ${word}${n === 1 ? "" : "s"}`;
const short = (n) => String(Number.isInteger(n) ? n : Number(n.toPrecision(3)));

function amount(bytes) {
  if (bytes == null) return null;
  if (bytes >= 999 * MIB) return `${(bytes / 1024 / MIB).toFixed(1)}\u00a0GiB`;
  return bytes >= MIB ? `${Number((bytes / MIB).toPrecision(3))}\u00a0MiB` : `${Math.ceil(bytes / 1024)}\u00a0KiB`;
}

function duration(seconds) {
  if (seconds == null) return null;
  if (seconds === 0) return "0\u00a0s";
  if (seconds < 0.995) return `${Math.max(Math.round(seconds * 1000), 0)}\u00a0ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 9.95 ? 1 : 0)}\u00a0s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)}\u00a0min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)}\u00a0h` : `${(seconds / 86400).toFixed(1)}\u00a0days`;
}

const TIME = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const DAY = { month: "short", day: "numeric" };
const timeOfDay = new Intl.DateTimeFormat("en-US", TIME);
const dayOfYear = new Intl.DateTimeFormat("en-US", DAY);
const clock = (time) => `${dayOfYear.format(time * 1000)} ${timeOfDay.format(time * 1000)}`;

// The labels of an axis, with as many digits as tell them apart.
function tickLabels(ticks) {
  const gap = Math.abs(ticks[1] - ticks[0]) || Math.abs(ticks[0]) || 1;
  const largest = Math.max(...ticks.map(Math.abs));
  const isExact = (digits) => ticks.every((n) => Math.abs(n.toPrecision(digits) - n) <= gap / 1000);
  const digits = [...Array(15).keys()].map((n) => n + 1).find(isExact) ?? 16;
  const isPlain = largest < 1e7 && largest >= 1e-4;
  return ticks.map((n) => (Math.abs(n) < gap / 1000 ? "0"
    : isPlain ? n.toLocaleString("en-US", { maximumSignificantDigits: digits })
      : Number(n.toPrecision(digits)).toExponential().replace("e+", "e")));
}

const SIGNS = { good: "✓", warn: "▲", bad: "✕", quiet: "■" };
const TONES = {
  running: "good", finished: "good", ready: "good", recovered: "good", restarted: "good",
  identical: "good", rounding: "good", differs: "bad",
  recovering: "warn", restarting: "warn", died_again: "warn",
  unknown: "warn", not_responding: "warn", no_progress: "warn",
  failed: "bad", dead: "bad", lost: "bad", not_recovered: "bad",
};

function badge(state, tone = TONES[state] ?? "quiet") {
  return h("span", { class: tone },
    h("span", { "aria-hidden": "true" }, SIGNS[tone], " "), state.replace("_", " "));
}

const SILENT_SECONDS = 15; // of a job that reports every second
const isOverdue = (view) => view.longest_step != null && !(view.steps != null && view.step >= view.steps)
  && view.now - view.last_step_at > Math.max(3 * view.longest_step, SILENT_SECONDS);

// The state, which is "running" only while there are signs of that.
function condition(view) {
  if (view.state !== "running") return view.state;
  if (view.isStale) return "unknown";
  if (view.recovering) return "recovering";
  if (view.alive_at && view.now - view.alive_at > SILENT_SECONDS) return "not_responding";
  if (view.phase) return view.phase;
  return isOverdue(view) ? "no_progress" : "running";
}

// Whether memory will last on the node that is nearest to trouble: [tone, verdict, reason].
function outlook(view) {
  const node = view.nodes[0];
  if (!node) return ["quiet", "–", "no reading"];
  const use = `${amount(node.used)} of ${amount(node.limit)}`;
  const share = `${Math.round((100 * node.used) / node.limit)}% used`;
  if (view.state !== "running" || view.isStale) return ["quiet", share, `last ${use}`];
  const [name, rate] = Object.entries(node.growth).sort((a, b) => b[1] - a[1])[0] ?? [];
  const growth = name && `${name} grows ${amount(rate)} a step`;
  if (name && node.limit_step < view.steps) return ["warn", `Full at step ${count(node.limit_step)}`, growth];
  if (node.room < 0.03 * node.limit) return ["warn", "Nearly full", `${amount(Math.max(node.room, 0))} until a kill`];
  if (name) return ["good", "Will last", `though ${growth}`];
  // Under guard a creep is told in a warning, and at first it is too soon to say.
  return view.step > 5 && !view.guard ? ["good", "No creep", use] : ["quiet", share, use];
}

// Where a node's fast tier is and how large. The chart leaves its memory out.
function fastTier(view, host) {
  const tier = view.nodes.find((each) => each.host === host)?.fast_tier;
  return tier && `Beside this, ${tier.text}.`;
}
