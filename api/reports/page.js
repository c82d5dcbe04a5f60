// Builds the plan page from its embedded explanation. Every string enters the page as a text node.
"use strict";

const plan = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const ABSENT = "–";

// Wording

const figures = (value) => value.toFixed(value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2);
const whole = (number) => number.toLocaleString("en");
const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const error = (amount) => (amount === null ? ABSENT : amount ? amount.toExponential(1) : "0");
const change = (seconds) => (seconds < 0 ? "−" : "+") + duration(Math.abs(seconds));
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const most = (numbers) => numbers.reduce((largest, number) => Math.max(largest, number), 0);

function scaled(value, units) {
  const [scale, unit] = units.find(([each]) => value >= 0.9995 * each) ?? units.at(-1);
  return [value / scale, unit];
}

function duration(seconds, digits = figures) {
  if (seconds === null) return ABSENT;
  const [value, unit] = scaled(seconds, [[1, "s"], [1e-3, "ms"], [1e-6, "µs"]]);
  return `${digits(value)} ${unit}`;
}

function size(bytes) {
  const [value, unit] = scaled(bytes, [[1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]);
  return `${unit === "B" ? value : figures(value)} ${unit}`;
}

// Control characters are spelt out, or a name could reverse the text beside it.
const printable = (text) => text.replace(/\p{C}/gu, (each) => `\\u{${each.codePointAt(0).toString(16)}}`);

// Elements

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children.flat()) {
    if (child) node.append(typeof child === "string" ? printable(child) : child);
  }
  return node;
}

function styled(node, properties) {
  for (const [name, value] of Object.entries(properties)) node.style.setProperty(name, value);
  return node;
}

const devices = new Map(plan.devices.map((each) => [each.id, each]));
const code = (text) => element("code", "", text);
const badge = (emulated) => emulated && element("span", "badge", "emulated");
const label = (id) => id + (devices.get(id)?.emulated ? " (emulated)" : "");

function colour(id) {
  const kind = devices.get(id)?.kind;
  const rank = plan.devices.filter((each) => each.kind === kind).indexOf(devices.get(id));
  return { "--colour": rank === 0 || rank === 1 ? `var(--${kind}-${rank})` : "var(--neutral)" };
}

function device(id) {
  return styled(element("span", "device", id, badge(devices.get(id)?.emulated)), colour(id));
}

// Columns are [title, class, cell]. Rows are added a page at a time, so that thousands stay quick.
function table(columns, rows, pageSize) {
  const body = element("tbody");
  const more = element("button", "more");
  const head = element("tr", "", columns.map(([title, className]) => element("th", className, title)));
  const extend = (number) => {
    for (const row of rows.slice(body.children.length, body.children.length + number)) {
      body.append(element("tr", "", columns.map(([, className, cell]) => element("td", className, cell(row)))));
    }
    const left = rows.length - body.children.length;
    more.hidden = left === 0;
    more.textContent = `Show more (${whole(left)} left)`;
  };
  more.addEventListener("click", () => extend(500));
  extend(pageSize);
  return element("div", "scroll", element("table", "", element("thead", "", head), body), more);
}

function fill(id, columns, rows) {
  byId(id).hidden = rows.length === 0;
  byId(id).append(table(columns, rows, id === "race" ? 24 : 8));
}

function subgraphBlock(index, text) {
  const subgraph = plan.subgraphs[index];
  const block = styled(element("button", "block", element("span", "", text)), colour(subgraph.device));
  block.title = [
    `Subgraph ${index} on ${label(subgraph.device)}`,
    `${count(subgraph.operations, "operation")}: ${subgraph.first} … ${subgraph.last}`,
    `predicted ${duration(subgraph.predicted)}, measured ${duration(subgraph.measured)}`,
  ].map(printable).join("\n");
  block.addEventListener("click", () => {
    byId("search").value = "";
    byId("where").value = `subgraph ${index}`;
    byId("where").dispatchEvent(new Event("input"));
    byId("operations").scrollIntoView();
  });
  return block;
}

// Sections

// An estimate that no timing of this model stands behind ranks plans well enough, but is no prediction.
const timed = (id) => devices.get(id)?.timed !== false;
const calibrated = plan.devices.every((each) => !each.operations || timed(each.id));
const traced = plan.subgraphs.some((each) => each.measured !== null);
const length = most(plan.timeline.map((step) => step.start + step.seconds));

function showSummary() {
  const measured = plan.measured ?? (traced ? length : null);
  const card = (title, figure, detail) =>
    element("div", "", element("dt", "", title), element("dd", "figure", figure), element("dd", "", detail));
  byId("figures").append(
    card(
      plan.measured !== null ? "Measured latency" : traced ? "One traced request" : calibrated ? "Predicted latency" : "Latency",
      [measured === null && !calibrated ? "not measured" : duration(measured ?? plan.predicted), badge(plan.emulated)],
      measured === null || !calibrated ? "" : `predicted ${duration(plan.predicted)}${plan.overlap ? " before overlap" : ""}`,
    ),
    card(plan.by_goal ? "Largest error, under an accuracy goal" : `Error (tolerance ${plan.tolerance})`, error(plan.error), plan.verification),
    card("Subgraphs", whole(plan.subgraphs.length), plan.origin),
    card("Copied each request", size(sum(plan.transfers.map((each) => each.nbytes))), `in ${count(plan.transfers.length, "transfer")}`),
  );
  const notes = Object.entries(plan.avoided).map(([id, why]) => `${label(id)} is out of use now: ${why}`);
  if (plan.devices.some((each) => each.emulated)) {
    notes.push("Emulated devices are stand-ins on the CPU: their times say nothing about real hardware.");
  }
  for (const note of [...notes, ...plan.notes]) byId("notes").append(element("p", "", note.replace(/\n/g, " ")));
}

function shareText(share) {
  return share > 0 && share < 0.01 ? "<1%" : share > 0.99 && share < 1 ? ">99%" : `${Math.round(100 * share)}%`;
}

function showPlacement() {
  byId("placement").classList.toggle("dense", plan.subgraphs.length > 100);
  plan.subgraphs.forEach((subgraph, index) => {
    const block = subgraphBlock(index, `${devices.get(subgraph.device).kind.toUpperCase()} · ${whole(subgraph.operations)}`);
    // A device's blocks are together as wide as its share of the arithmetic.
    const owner = devices.get(subgraph.device);
    const width = owner.share === undefined ? subgraph.operations : (1000 * owner.share * subgraph.operations) / owner.operations;
    byId("placement").append(styled(block, { "flex-grow": Math.max(width, 1) }));
  });
  for (const each of plan.devices) {
    const arithmetic = each.share === undefined ? "" : `${shareText(each.share)} of the arithmetic, in `;
    const share = each.operations ? arithmetic + count(each.operations, "operation") : "unused";
    const item = element("li", "", device(each.id), element("span", "quiet", ` ${share}`));
    item.title = printable(each.name);
    byId("legend").append(item);
  }
}

function showTimeline() {
  const shapes = Object.entries(plan.shapes).map(([name, sizes]) => `${name} [${sizes.join(", ")}]`);
  const inputs = shapes.length ? ` on ${shapes.slice(0, 3).join(", ")}${shapes.length > 3 ? ", …" : ""}` : "";
  byId("timeline-source").textContent = printable(`one ${traced ? "measured" : calibrated ? "predicted" : "roughly estimated"} request${inputs}`);
  const lanes = new Map(plan.devices.filter((each) => each.operations).map((each) => [each.id, element("div", "lane")]));
  if (plan.transfers.length) lanes.set("copies", element("div", "lane"));
  const percent = (seconds) => `${(100 * seconds) / (length || 1)}%`;
  for (const step of plan.timeline) {
    const transfer = plan.transfers[step.transfer];
    const block = transfer ? styled(element("div", "block"), colour()) : subgraphBlock(step.subgraph, duration(step.seconds));
    if (transfer) {
      const route = `${label(transfer.source)} → ${label(transfer.target)}`;
      block.title = printable(`${transfer.tensor}: ${route}, ${size(transfer.nbytes)}, ${duration(step.seconds)}`);
    }
    styled(block, { left: percent(step.start), width: percent(step.seconds) });
    lanes.get(transfer ? "copies" : plan.subgraphs[step.subgraph].device).append(block);
  }
  for (const [id, lane] of lanes) byId("timeline").append(device(id), lane);
  if (!length) return;
  const magnitude = 10 ** Math.floor(Math.log10(length / 4));
  const tick = [5, 2, 1].map((factor) => factor * magnitude).find((each) => length / each >= 4) ?? magnitude;
  const axis = element("div", "axis");
  for (let index = 0; index * tick < 0.94 * length; index += 1) {
    const text = index ? duration(index * tick, (value) => Number(value.toPrecision(3))) : "0";
    axis.append(styled(element("span", "", text), { left: percent(index * tick) }));
  }
  byId("timeline").append(element("div"), axis);
}

function showRace() {
  const slowest = most(plan.race.map((entry) => entry.measured ?? 0));
  const bar = (entry) =>
    entry.measured !== null &&
    styled(element("div", entry.outcome === "won" ? "bar won" : "bar"), { width: `${(100 * entry.measured) / slowest}%` });
  const tone = (outcome) => (outcome === "won" ? "good" : /^(rejected|failed)/.test(outcome) ? "bad" : "quiet");
  const timed = [
    ["Measured", "number", (entry) => duration(entry.measured)],
    ["", "bars", bar],
    ["Spread", "number", (entry) => (entry.spread === null ? ABSENT : `${(100 * entry.spread).toFixed(1)}%`)],
  ];
  fill("race", [
    ["Candidate", "prose", (entry) => [entry.label, badge(entry.emulated && !entry.label.includes("emulated"))]],
    ["Predicted", "number", (entry) => duration(entry.predicted)],
    ...(slowest ? timed : []),
    ["Error", "number", (entry) => error(entry.error)],
    ["Outcome", "prose", (entry) => element("span", tone(entry.outcome), entry.outcome)],
  ], plan.race);
}

function drawn(tag, attributes, ...children) {
  const node = document.createElementNS(byId("plot").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.map((child) => (typeof child === "string" ? printable(child) : child)));
  return node;
}

function showTrade() {
  const judged = plan.race.filter((entry) => entry.score && entry.measured);
  const exact = plan.race.filter((entry) => !entry.score && entry.measured && !entry.outcome.startsWith("rejected"));
  byId("trade").hidden = !judged.length || !exact.length;
  if (byId("trade").hidden) return;
  // A plan is scored on the metric that it came nearest to missing. The plot has the commonest one.
  const tally = (entry) => judged.filter((other) => other.score.metric === entry.score.metric).length;
  const { metric, least } = judged.reduce((one, other) => (tally(other) > tally(one) ? other : one)).score;
  const points = judged.filter((entry) => entry.score.metric === metric);
  const base = exact.reduce((one, other) => (other.measured < one.measured ? other : one));
  const worst = Math.min(least, ...points.map((entry) => entry.score.low));
  const best = metric === "snr" ? 1.15 * most([least, ...points.map((entry) => entry.score.high)]) : 1;
  const span = 1.1 * (best - worst) || 0.01;
  const fastest = 1.2 * most([1, ...points.map((entry) => base.measured / entry.measured)]);
  const x = (value) => 860 - (790 * (best - value)) / span;
  const y = (speedUp) => 260 - (240 * speedUp) / fastest;
  const text = (left, top, anchor, words) => drawn("text", { x: left, y: top, "text-anchor": anchor }, words);
  const value = (number) => (metric === "snr" ? `${number.toFixed(0)} dB` : number.toFixed(Math.min(9, 2 - Math.floor(Math.log10(span)))));
  const mark = (entry, low, middle, high) => {
    const top = y(base.measured / entry.measured);
    const tone = entry.outcome === "won" ? "won" : entry.score?.share > 1 ? "missed" : "";
    const words = `${entry.label}: ${(base.measured / entry.measured).toFixed(2)}×`;
    const side = x(middle) > 450 ? "end" : "start";
    return drawn("g", { class: tone }, drawn("title", {}, words),
      drawn("line", { x1: x(low), x2: x(high), y1: top, y2: top }),
      drawn("circle", { cx: x(middle), cy: top, r: tone === "won" ? 7 : 4 }),
      ...(tone === "won" ? [text(x(middle), top - 13, side, `chosen: ${words}`)] : []));
  };
  const ticks = [0, 1, 2, 3, 4];
  byId("plot").append(
    ...ticks.map((tick) => drawn("line", { class: "grid", x1: 70, x2: 860, y1: y((fastest * tick) / 4), y2: y((fastest * tick) / 4) })),
    ...ticks.map((tick) => text(60, y((fastest * tick) / 4) + 4, "end", `${((fastest * tick) / 4).toFixed(1)}×`)),
    ...ticks.map((tick) => text(x(best - (span * tick) / 4), 278, "middle", tick ? value(best - (span * tick) / 4) : "exact")),
    text(465, 296, "middle", metric),
    drawn("line", { class: "goal", x1: x(least), x2: x(least), y1: 14, y2: 260 }),
    text(x(least), 10, "middle", "goal"),
    mark(base, best, best, best),
    ...points.toSorted((one, other) => (one.outcome === "won") - (other.outcome === "won"))
      .map((entry) => mark(entry, entry.score.low, entry.score.value, Math.min(best, entry.score.high))),
  );
}

function showSteps() {
  const side = (index) => [element("span", "quiet", `#${index} `), device(plan.subgraphs[index].device)];
  const times = [
    ["Predicted", "number", (row) => duration(((row.device ? timed(row.device) : calibrated) && row.predicted) || null)],
    ...(traced ? [["Measured", "number", (row) => duration(row.measured)]] : []),
  ];
  fill("cuts", [
    ["From", "short", (cut) => side(cut.source)],
    ["To", "short", (cut) => side(cut.target)],
    ["Data", "number", (cut) => (cut.tensors.length ? `${size(cut.nbytes)} ${cut.copied ? "copied" : "shared"}` : "none")],
    ["Forced by", "prose name", (cut) => code(cut.operation)],
    ["Cause", "prose", (cut) => cut.cause],
  ], plan.cuts);
  fill("subgraphs", [
    ["Device", "short", (row) => side(row.index)],
    ["Operations", "number", (row) => whole(row.operations)],
    ...times,
    ["From … to", "prose", (row) => code(row.operations === 1 ? row.first : `${row.first} … ${row.last}`)],
    ["Settings", "", (row) => Object.entries(row.settings).map((pair) => pair.join("=")).join(", ") || ABSENT],
  ], plan.subgraphs.map((row, index) => ({ ...row, index })));
  fill("transfers", [
    ["From", "short", (row) => device(row.source)],
    ["To", "short", (row) => device(row.target)],
    ["Size", "number", (row) => size(row.nbytes)],
    ...times,
    ["Tensor", "prose", (row) => code(row.tensor)],
  ], plan.transfers);
}

function showOperations() {
  const absent = (reason) => ({ reason, predicted: null, alternatives: {}, refusals: {} });
  const rows = [
    ...plan.operations.map((row) => ({ ...row, places: [`device ${row.device}`, `subgraph ${row.subgraph}`] })),
    ...plan.rewritten.map((row) => ({ ...row, ...absent(`rewritten in the form “${row.form}”`), places: ["rewritten"] })),
    ...plan.folded.map((row) => ({ ...row, ...absent("folded away: constant or unused"), places: ["folded"] })),
  ];
  for (const row of rows) {
    const words = [row.name, row.type, row.device ? label(row.device) : "", row.reason, ...Object.values(row.refusals)];
    row.words = words.join("\n").toLowerCase();
  }
  const choices = [
    ["", "Everywhere"],
    ...plan.devices.filter((each) => each.operations).map((each) => [`device ${each.id}`, label(each.id)]),
    ...(plan.rewritten.length ? [["rewritten", "Rewritten"]] : []),
    ...(plan.folded.length ? [["folded", "Folded away"]] : []),
    ...plan.subgraphs.map((each, index) => [`subgraph ${index}`, `Subgraph ${index}: ${label(each.device)}`]),
  ];
  for (const [value, text] of choices) byId("where").append(Object.assign(element("option", "", text), { value }));
  const other = (id, className, text) => element("div", "", device(id), " ", element("span", className, text));
  const columns = [
    ["Name", "prose name", (row) => [code(row.name), element("div", "quiet", row.type)]],
    ["Device", "short", (row) => (row.device ? [device(row.device), element("div", "quiet", `subgraph ${row.subgraph}`)] : ABSENT)],
    ["Predicted", "number", (row) => duration(timed(row.device) ? row.predicted : null)],
    ["Reason", "prose", (row) => row.reason],
    ["Rejected alternatives", "prose wide", (row) => [
      ...Object.entries(row.alternatives).map(([id, seconds]) => other(id, "quiet", timed(id) && timed(row.device) ? change(seconds) : "could take it")),
      ...Object.entries(row.refusals).map(([id, why]) => other(id, "bad", why)),
    ]],
  ];
  const update = () => {
    const terms = byId("search").value.toLowerCase().split(/\s+/);
    const place = byId("where").value;
    const found = rows.filter((row) => (!place || row.places.includes(place)) && terms.every((term) => row.words.includes(term)));
    if (byId("order").value === "time") found.sort((one, two) => two.predicted - one.predicted);
    byId("matches").textContent = `${whole(found.length)} of ${whole(rows.length)}`;
    byId("operation-table").replaceChildren(found.length ? table(columns, found, 100) : element("p", "quiet", "No operation matches."));
  };
  for (const id of ["search", "where", "order"]) byId(id).addEventListener("input", update);
  update();
}

showSummary();
showPlacement();
showTimeline();
showTrade();
showRace();
showSteps();
showOperations();
