// One example's halting maps and shaded passage, and reading a cell of them.

const HINT = "Point at a cell or tap it, or tab to the map and use the arrow keys.";
const DARK = 0.55; // Text on a deeper shade is white.
const MAX_LABELS = 32; // A map with more steps has thin rows, and numbers only some.

let chosen = null; // The cell that was tapped or reached by key: { drawn, place, step }.

// The chosen cell stays for as long as its example does, though a decoder's answer may get shorter.
function drawStacks(run, example, stacks) {
  const all = stacks.map((stack, number) => ({ run, example, stack, number }));
  byId("stacks").replaceChildren(...all.flatMap(drawStack));
  labelLines();
  const drawn = chosen?.drawn.example === example && all[chosen.drawn.number];
  choose(drawn ? { ...chosen, drawn, place: Math.min(chosen.place, drawn.stack.tokens.length - 1) } : null);
}

function drawStack(drawn) {
  const { run, stack } = drawn;
  const { tokens, title, passage } = stack;
  const count = `${tokens.length} token${tokens.length === 1 ? "" : "s"}`;
  const summary = element("span", "note", `${count}, mean depth ${meanDepth([stack]).toFixed(2)}`);
  const map = element("div", "map", ...tokens.map((token) => drawColumn(token, run.steps)));
  map.classList.toggle("tall", run.steps > 8);
  map.classList.toggle("deep", run.steps > MAX_LABELS);
  map.style.setProperty("--steps", run.steps);
  drawn.map = map;
  listen(map, drawn, `Halting map: ${title}`);
  const parts = [element("h3", "", title, summary), map];
  if (!passage) return parts;

  const words = passage.map((text, place) => drawWord(text, tokens[place].remaining.length / run.steps));
  drawn.passage = element("div", "passage", ...words);
  listen(drawn.passage, drawn, "The passage, shaded by depth");
  const scale = element("span", "legend note", "0 ", element("i", "scale"), ` ${run.steps} steps`);
  return [element("h3", "", "The passage, shaded by depth", scale), drawn.passage, ...parts];
}

function drawColumn(token, steps) {
  const cells = Array.from({ length: steps }, (_, step) => {
    const live = step < token.remaining.length;
    const cell = element("div", live ? "cell live" : "cell");
    if (step === 0) cell.dataset.label = "step 1";
    else if (steps <= MAX_LABELS || (step + 1) % Math.ceil(steps / 8) === 0) cell.dataset.label = step + 1;
    if (live) cell.style.background = shade(token.remaining[step]);
    return cell;
  });
  return element("div", "token", element("code", "", token.text), ...cells);
}

function drawWord(text, share) {
  const word = element("span", share > DARK ? "dark" : "", text);
  word.style.background = shade(share);
  return word;
}

// A long example folds onto several lines, and each needs the numbers of the steps.
function labelLines() {
  for (const map of document.querySelectorAll(".map")) {
    const tops = [...map.children].map((column) => column.lastChild.offsetTop);
    tops.forEach((top, place) => map.children[place].classList.toggle("starts-line", top !== tops[place - 1]));
  }
}

// Reading a cell

// A map or a passage is one tab stop, within which the arrow keys move.
function listen(area, drawn, label) {
  Object.assign(area, { tabIndex: 0, role: "application", ariaLabel: `${label}. Use the arrow keys.` });
  const start = () => (chosen?.drawn === drawn ? chosen : { drawn, place: 0, step: 0 });
  const reveal = (cell) => {
    choose(cell);
    area.querySelector(".chosen")?.scrollIntoView({ block: "nearest" });
  };
  area.onfocus = () => area.matches(":focus-visible") && reveal(start());
  area.onclick = ({ target }) => reveal(cellAt(target, area, drawn));
  area.onpointermove = ({ target }) => read(cellAt(target, area, drawn) ?? chosen);
  area.onpointerleave = () => read(chosen);
  area.onkeydown = (event) => {
    const cell = !event.altKey && !event.metaKey && afterKey(event.key, start()); // Alt+← is Back.
    if (!cell) return;
    event.preventDefault();
    reveal(cell);
  };
}

// A token by itself stands for its last step.
function cellAt(target, area, drawn) {
  const place = [...area.children].findIndex((child) => child.contains(target));
  if (place < 0) return null;
  const row = [...area.children[place].querySelectorAll(".cell")].indexOf(target);
  return { drawn, place, step: row < 0 ? drawn.stack.tokens[place].remaining.length - 1 : row };
}

function afterKey(key, { drawn, place, step }) {
  const lastPlace = drawn.stack.tokens.length - 1;
  const change = {
    ArrowLeft: { place: Math.max(place - 1, 0) },
    ArrowRight: { place: Math.min(place + 1, lastPlace) },
    ArrowUp: { step: Math.max(step - 1, 0) },
    ArrowDown: { step: Math.min(step + 1, drawn.run.steps - 1) },
    Home: { place: 0 },
    End: { place: lastPlace },
  }[key];
  return change && { drawn, place, step, ...change };
}

function choose(cell) {
  chosen = cell;
  for (const old of document.querySelectorAll(".chosen")) old.classList.remove("chosen");
  if (cell) {
    const { drawn, place, step } = cell;
    drawn.map.children[place].querySelectorAll(".cell")[step].classList.add("chosen");
    drawn.passage?.children[place].classList.add("chosen");
  }
  read(cell);
}

function read(cell) {
  const text = cell ? describe(cell) : HINT;
  byId("reading").classList.toggle("filled", Boolean(cell));
  if (byId("reading").textContent !== text) byId("reading").textContent = text; // It is read aloud.
}

function describe({ drawn: { run, stack }, place, step }) {
  const { text, remaining, choices } = stack.tokens[place];
  const name = `${text} (token ${place + 1})`;
  if (step >= remaining.length) return `${name}\nstep ${step + 1}: halted after step ${remaining.length}`;
  const experts = stack.routers.flatMap((router, number) => {
    const taken = choices[number][step].filter(([expert]) => expert >= 0);
    const listed = taken.map(([expert, gate]) => `${expert} (${gate}%)`).join(", ");
    return taken.length ? [`${router} experts: ${listed}`] : [];
  });
  const left = run.quantity ? `, ${run.quantity} ${remaining[step]}` : "";
  return [name, `step ${step + 1} of ${remaining.length}${left}`, ...experts].join("\n");
}

addEventListener("keydown", ({ key }) => key === "Escape" && choose(null));
addEventListener("resize", labelLines);
