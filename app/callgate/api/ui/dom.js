// Building the page. Strings only ever become text nodes, so nothing that a caller or a tool wrote can be markup.

const byId = (id) => document.getElementById(id);

/** An element, from "tag.class.class" and children. Children that are false, null or undefined are left out. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  element.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

const set = Object.assign;

function withVariables(element, variables) {
  for (const [name, value] of Object.entries(variables)) element.style.setProperty(`--${name}`, value);
  return element;
}

/** Give `parent` these children, keeping what is unchanged, and with it the focus, selection and scroll position. */
function draw(parent, ...children) {
  patch(parent, el("div", children));
}

function patch(parent, wanted) {
  const present = [...parent.childNodes];
  for (const child of [...wanted.childNodes]) {
    const old = present.shift();
    if (!old) parent.append(child);
    else if (!old.cloneNode().isEqualNode(child.cloneNode())) old.replaceWith(child);
    else if (!old.isEqualNode(child)) patch(old, child);
  }
  for (const old of present) old.remove();
}

/** What is open (`batch`, `call`, `key`, `cursor`) is in the address, so it can be shared and needs no listeners. */
const opened = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function address(changes) {
  const entries = Object.entries({ ...opened(), ...changes });
  return `#?${new URLSearchParams(entries.filter(([, value]) => value != null))}`; // a bare "#" would scroll to the top
}

const link = (selector, changes, ...children) => set(el(selector, children), { href: address(changes) });
const pill = (tone, text) => el(`span.pill.${tone}`, text);
const clipped = (selector, text) => set(el(`${selector}.clipped`, text), { title: text });
const notice = (title, text) => el("div.notice", el("strong", title), el("span.quiet", text));

function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value != null && value !== "");
  return el("dl", known.map(([name, value]) => el("div", el("dt", name), el("dd", value))));
}

function table(selector, headings, ...groups) {
  const head = el("thead", el("tr", headings.map((heading) => el("th", heading))));
  return el(selector, head, groups.map((rows) => el("tbody", rows)));
}

const MAX_SHOWN_CHARS = 20_000;

/** What a call or a key ended with: its error's message, or its result. */
function outcome({ error, result }) {
  const text = error ? error.message : typeof result === "string" ? result : JSON.stringify(result, null, 2);
  const left = text.length - MAX_SHOWN_CHARS;
  return el("pre", text.slice(0, MAX_SHOWN_CHARS), left > 0 && `\n… and ${left.toLocaleString()} more characters`);
}

function duration(ms) {
  const units = [["d", 86_400_000], ["h", 3_600_000], ["min", 60_000], ["s", 1000]];
  const [unit, size] = units.find(([, size]) => ms >= size) ?? ["ms", 1];
  return `${Number((ms / size).toPrecision(3))} ${unit}`;
}

const timeOfDay = (iso) => new Date(iso).toLocaleTimeString([], { hourCycle: "h23" });
const dateAndTime = (iso) => iso && `${new Date(iso).toLocaleDateString([], { dateStyle: "medium" })}, ${timeOfDay(iso)}`;
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
