// Choosing a run, an example and a threshold, and moving between sections.

const ORDERS = {
  sample: () => 0,
  deepest: ({ stacks }) => -meanDepth(stacks),
  shallowest: ({ stacks }) => meanDepth(stacks),
  longest: ({ stacks }) => -stacks[0].tokens.length,
};
const narrow = matchMedia("(max-width: 44rem)");

let view = viewInAddress();

function change(changes) {
  view = { ...view, ...changes };
  render();
  remember(view);
}

// The examples that the controls of a view select, in its order. `kept` stays, even if it is right.
function listed({ run, threshold, order, errors }, kept) {
  const position = runs[run].thresholds.indexOf(threshold);
  return runs[run].examples
    .map((example, place) => ({ example, place, outcome: example.outcomes[position] }))
    .filter(({ place, outcome }) => !errors || outcome.verdict?.wrong || place === kept)
    .sort((a, b) => ORDERS[order](a.outcome) - ORDERS[order](b.outcome));
}

function render() {
  const run = runs[view.run];
  const example = run.examples[view.example];
  const outcome = example.outcomes[run.thresholds.indexOf(view.threshold)];
  byId("run").value = view.run + 1;
  byId("order").value = view.order;
  byId("errors").checked = view.errors;
  byId("no-errors").hidden = !view.errors || listed(view).length > 0;
  byId("explanation").textContent = run.explanation;
  byId("token-note").textContent = run.tokens;
  byId("quantity").textContent = run.quantity;
  byId("map-legend").hidden = !run.quantity;
  renderPicker();
  renderThreshold(run);
  renderFacts(run, example, outcome);
  drawStacks(run, example, outcome.stacks);
}

function renderPicker() {
  const entries = listed(view, view.example);
  const at = entries.findIndex(({ place }) => place === view.example);
  byId("example").replaceChildren(...entries.map(option));
  byId("example").selectedIndex = at;
  byId("position").textContent = `${at + 1} of ${entries.length}`;
  // A button that is really disabled would drop the focus.
  byId("previous").ariaDisabled = at === 0;
  byId("next").ariaDisabled = at === entries.length - 1;
}

function option({ example, place, outcome }) {
  const mark = outcome.verdict ? (outcome.verdict.wrong ? "✗ " : "✓ ") : "";
  const words = [`${mark}${example.origin}`, `depth ${meanDepth(outcome.stacks).toFixed(2)}`];
  if (!narrow.matches) words.push(example.input.replaceAll("\t", " ; ").slice(0, 110));
  return new Option(words.join(" · "), place);
}

function renderThreshold({ thresholds, effects }) {
  const position = thresholds.indexOf(view.threshold);
  byId("threshold-control").hidden = thresholds.length === 1;
  Object.assign(byId("threshold"), { max: thresholds.length - 1, value: position, ariaValueText: view.threshold });
  byId("threshold-value").textContent = view.threshold;
  byId("effect").textContent = effects[position] ?? "";
}

function renderFacts({ labels }, example, { output, verdict, stacks }) {
  const answer = (text) => [text, ...(Object.hasOwn(labels, text) ? [element("span", "meaning", labels[text])] : [])];
  const badge = verdict ? [element("span", `verdict ${verdict.wrong ? "wrong" : ""}`, verdict.text)] : [];
  const facts = [];
  if (!stacks[0].passage || output !== null) facts.push(["input", example.input.replaceAll("\t", "\n")]);
  if (output !== null) facts.push(["output", ...answer(output), ...badge]);
  if (example.reference !== null) facts.push(["reference", ...answer(example.reference)]);
  byId("facts").replaceChildren(
    ...facts.flatMap(([name, ...content]) => [element("dt", "", name), element("dd", "", ...content)]),
  );
}

function move(by) {
  const next = byId("example").options[byId("example").selectedIndex + by];
  if (next) change({ example: Number(next.value) });
}

function goTo(section) {
  section?.querySelector("h2").focus({ preventScroll: true });
  section?.scrollIntoView();
}

// Stay on the same input and threshold where the other run has them, so that runs can be compared.
byId("run").onchange = ({ target: { selectedIndex: run } }) => {
  const { input } = runs[view.run].examples[view.example];
  const { examples, thresholds, threshold } = runs[run];
  const kept = runs[view.run].thresholds.length > 1 && thresholds.includes(view.threshold);
  const example = Math.max(0, examples.findIndex((each) => each.input === input));
  change({ run, example, threshold: kept ? view.threshold : threshold });
};
byId("order").onchange = ({ target: { value: order } }) => {
  change({ order, example: listed({ ...view, order })[0]?.place ?? view.example });
};
byId("errors").onchange = ({ target: { checked: errors } }) => {
  const places = listed({ ...view, errors }).map(({ place }) => place);
  change({ errors, example: places.includes(view.example) ? view.example : (places[0] ?? view.example) });
};
// A whole drag is one entry in the history.
byId("threshold").oninput = ({ target }) => {
  view.threshold = runs[view.run].thresholds[target.value];
  render();
};
byId("threshold").onchange = () => remember(view);
byId("example").onchange = ({ target }) => change({ example: Number(target.value) });
byId("previous").onclick = () => move(-1);
byId("next").onclick = () => move(1);
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault(); // It would lose the view, and in a notebook load the notebook's address.
    remember(view, link.hash.slice(1));
    goTo(byId(link.hash.slice(1)));
  };
}
narrow.onchange = renderPicker;

function restore() {
  view = viewInAddress();
  render();
  goTo(sectionInAddress());
}

addEventListener("popstate", restore);
restore();
