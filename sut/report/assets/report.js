// The example browser. Users' text reaches the page only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const { runs, shades } = JSON.parse(byId("data").textContent);

const ORDERS = {
  sample: () => 0,
  deepest: (outcome) => -meanDepth(allTokens(outcome)),
  shallowest: (outcome) => meanDepth(allTokens(outcome)),
  longest: (outcome) => -Object.values(outcome.stacks)[0].length,
};
const STACK_TITLES = { encoder: "Encoder", decoder: "Decoder, by the token that it wrote" };

let run; // The one being browsed.
let selected; // A place in its examples.

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

function allTokens(outcome) {
  return Object.values(outcome.stacks).flat();
}

function meanDepth(tokens) {
  return tokens.reduce((sum, token) => sum + token.mass.length, 0) / tokens.length;
}

function outcomeOf(example) {
  return example.outcomes[byId("threshold").value];
}

// Controls

function chooseRun() {
  const input = run?.examples[selected]?.input;
  const threshold = run?.thresholds.length > 1 ? run.thresholds[byId("threshold").value] : null;
  run = runs[byId("run").selectedIndex];
  // Stay on the same input and threshold where this run has them, so that runs can be compared.
  const kept = run.thresholds.includes(threshold) ? threshold : run.threshold;
  byId("threshold").max = run.thresholds.length - 1;
  byId("threshold").value = run.thresholds.indexOf(kept);
  byId("threshold-control").hidden = run.thresholds.length === 1;
  selected = run.examples.findIndex((example) => example.input === input);
  listExamples();
}

function listExamples() {
  const key = ORDERS[byId("order").value];
  const listed = run.examples
    .map((example, place) => ({ example, place, outcome: outcomeOf(example) }))
    .filter(({ outcome }) => !byId("errors").checked || outcome.verdict?.wrong)
    .sort((a, b) => key(a.outcome) - key(b.outcome));
  const options = listed.map(({ example, place, outcome }) => {
    const mark = outcome.verdict ? (outcome.verdict.wrong ? "✗ " : "✓ ") : "";
    const depth = meanDepth(allTokens(outcome)).toFixed(2);
    const input = example.input.replaceAll("\t", " ; ").slice(0, 110);
    return new Option(`${mark}${example.origin} · depth ${depth} · ${input}`, place);
  });
  byId("example").replaceChildren(...options);
  byId("example").selectedIndex = Math.max(0, listed.findIndex(({ place }) => place === selected));
  const threshold = run.thresholds[byId("threshold").value];
  byId("threshold-value").value = threshold;
  byId("threshold").ariaValueText = threshold;
  showExample();
}

function move(by) {
  byId("example").selectedIndex += by;
  showExample();
}

// The example

function showExample() {
  const { selectedIndex, length, value } = byId("example");
  byId("position").textContent = `${selectedIndex + 1} of ${length}`;
  byId("previous").disabled = selectedIndex <= 0;
  byId("next").disabled = selectedIndex >= length - 1;
  byId("no-examples").hidden = length > 0;
  byId("shown").hidden = length === 0;
  byId("tooltip").hidden = true;
  if (length === 0) return;

  selected = Number(value);
  const example = run.examples[selected];
  const outcome = outcomeOf(example);
  const { verdict } = outcome;
  const badge = verdict ? [element("span", `verdict ${verdict.wrong ? "wrong" : ""}`, verdict.text)] : [];
  const facts = [
    ["input", example.input.replaceAll("\t", "\n")],
    ["output", outcome.output, ...badge],
    ...(example.reference === null ? [] : [["reference", example.reference]]),
  ];
  byId("facts").replaceChildren(
    ...facts.flatMap(([name, ...content]) => [element("dt", "", name), element("dd", "", ...content)]),
  );
  byId("stacks").replaceChildren(...Object.keys(outcome.stacks).flatMap((name) => drawStack(name, outcome)));
  labelLines();
}

function drawStack(name, outcome) {
  const tokens = outcome.stacks[name];
  const count = `${tokens.length} token${tokens.length === 1 ? "" : "s"}`;
  const summary = element("span", "note", `${count}, mean depth ${meanDepth(tokens).toFixed(2)}`);
  const map = element("div", "map", ...tokens.map((token) => drawToken(token, outcome.routers[name])));
  map.style.setProperty("--cell", run.steps > 8 ? "0.75rem" : "1.25rem");
  return [element("h3", "", STACK_TITLES[name], summary), map];
}

function drawToken(token, routers) {
  const cells = Array.from({ length: run.steps }, (_, step) => {
    const live = step < token.mass.length;
    const cell = element("div", live ? "cell live" : "cell");
    cell.dataset.label = step === 0 ? "step 1" : step + 1;
    if (live) cell.style.background = shades[Math.round(token.mass[step] * (shades.length - 1))];
    cell.onpointerenter = () => showTooltip(cell, describe(token, step, routers));
    cell.onpointerleave = () => (byId("tooltip").hidden = true);
    return cell;
  });
  const column = element("div", "token", element("code", "", token.text), ...cells);
  column.tabIndex = 0;
  column.onfocus = () => {
    if (!column.matches(":focus-visible")) return; // A pointer has its own cell.
    showTooltip(column, `${token.text}\ndepth ${token.mass.length}\nremaining mass ${token.mass.join(", ")}`);
  };
  column.onblur = () => (byId("tooltip").hidden = true);
  return column;
}

// A long example folds onto several lines, and each needs the numbers of the steps.
function labelLines() {
  for (const map of document.querySelectorAll(".map")) {
    const tops = [...map.children].map((column) => column.lastChild.offsetTop);
    tops.forEach((top, place) => map.children[place].classList.toggle("starts-line", top !== tops[place - 1]));
  }
}

function describe(token, step, routers) {
  const depth = token.mass.length;
  if (step >= depth) return `${token.text}\nhalted after step ${depth}`;
  const experts = routers.flatMap((router, number) => {
    const choices = token.choices[number][step].filter(([expert]) => expert >= 0);
    const listed = choices.map(([expert, gate]) => `${expert} (${gate}%)`).join(", ");
    return choices.length ? [`${router} experts: ${listed}`] : [];
  });
  return [token.text, `step ${step + 1} of ${depth}, remaining mass ${token.mass[step]}`, ...experts].join("\n");
}

function showTooltip(anchor, text) {
  const tooltip = Object.assign(byId("tooltip"), { textContent: text, hidden: false });
  const { left, top, bottom } = anchor.getBoundingClientRect();
  const { clientWidth, clientHeight } = document.documentElement;
  const fitsBelow = bottom + tooltip.offsetHeight + 16 < clientHeight;
  tooltip.style.left = `${Math.max(8, Math.min(left, clientWidth - tooltip.offsetWidth - 8))}px`;
  tooltip.style.top = `${fitsBelow ? bottom + 8 : top - tooltip.offsetHeight - 8}px`;
}

// Start

for (const each of runs) each.examples = await Promise.all(each.examples.map(unpack));

// Not links: inside a notebook's frame, those would load the notebook's own address.
for (const button of document.querySelectorAll("nav button")) {
  button.onclick = () => byId(button.dataset.section).scrollIntoView();
}
byId("run").onchange = chooseRun;
byId("order").onchange = () => {
  selected = null;
  listExamples();
};
byId("errors").onchange = listExamples;
byId("threshold").oninput = listExamples;
byId("example").onchange = showExample;
byId("previous").onclick = () => move(-1);
byId("next").onclick = () => move(1);
byId("scale").style.background = `linear-gradient(to right, ${shades.join(", ")})`;
addEventListener("resize", labelLines);
chooseRun();
