// Builds elements from data. A string only ever becomes a text node, so markup in it stays text.

const byId = (id) => document.getElementById(id);

function h(tag, attributes, ...children) {
  const element = ["svg", "line"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

// Changes only what differs, so that focus, a selection and an open <details> outlast a refresh.
function show(id, ...children) {
  patchChildren(byId(id), h("div", null, children));
}

function patchChildren(old, fresh) {
  const keyOf = (node) => node.dataset?.key;
  const wanted = [...fresh.childNodes];
  const keys = new Set(wanted.map(keyOf));
  for (const node of [...old.childNodes]) if (keyOf(node) && !keys.has(keyOf(node))) node.remove();
  wanted.forEach((node, index) => {
    const there = old.childNodes[index] ?? null;
    if (there?.nodeName === node.nodeName && keyOf(there) === keyOf(node)) patch(there, node);
    else old.insertBefore(node, there);
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  const chosen = fresh.nodeName === "SELECT" ? fresh.value : null;
  patchChildren(old, fresh);
  if (chosen !== null) old.value = chosen;
}

function choice(label, wish, options, chosen) {
  const items = options.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("label", { "data-key": wish }, label, " ", h("select", { "data-wish": wish }, items));
}

// Each column is [title, cell, class].
function table(label, columns, rows, keyOf) {
  const cells = (row) =>
    columns.map(([, cell, kind], index) =>
      h(index ? "td" : "th", { class: kind, scope: index ? null : "row" }, cell(row) ?? "–"));
  return h("div", { class: "scroll" }, h("table", { "aria-label": label },
    h("thead", null, h("tr", null, columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title)))),
    h("tbody", null, rows.map((row) => h("tr", { "data-key": keyOf(row) }, cells(row))))));
}

const facts = (pairs) =>
  h("dl", { class: "facts" }, pairs.filter(([, v]) => v != null && v !== "").map(([name, value]) =>
    [h("dt", null, name), h("dd", null, value)]));
