// Plain DOM. Text only ever becomes text nodes, since names come from the user's files.

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function box(className, ...children) {
  return element("div", { className }, ...children);
}

function button(text, onclick, title) {
  return element("button", { className: "jupyter-button", type: "button", onclick, title }, text);
}

function labelled(text, input, title) {
  Object.assign(input, { ariaLabel: text, title });
  return element("label", { className: "labkit-row", title }, element("span", {}, text), input);
}

function ticked(text, input, title) {
  Object.assign(input, { type: "checkbox", title });
  return element("label", { className: "labkit-choice", title }, input, text);
}

function foldout(text, title, ...children) {
  return element("details", {}, element("summary", { title }, text), ...children);
}

// Marks the node as where the errors of a request with this place are shown.
function placed(place, node) {
  node.dataset.place = place;
  return node;
}

// Writing the same text again would lose the user's selection.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function onEnter(input, action) {
  input.addEventListener("keydown", ({ key, isComposing }) => {
    if (key === "Enter" && !isComposing) action();
  });
}

// A field that commits on Enter, Tab or a click elsewhere. `show` spares what is being typed.
function textField(commit, properties = {}) {
  const input = element("input", { type: "text", spellcheck: false, ...properties });
  let typing = false;
  const finish = () => {
    if (typing) commit(input.value);
    typing = false;
  };
  input.oninput = () => (typing = true);
  input.onblur = finish;
  onEnter(input, finish);
  input.show = (text) => {
    if (!typing && input.value !== text) input.value = text;
  };
  return input;
}

// Returns a function that shows a list in `parent`. make(item) gives {node, show}. A node lives as
// long as its key does, and so keeps its focus and a drag that is under way.
function list(parent, keyOf, make) {
  let parts = new Map();
  return (items) => {
    const old = parts;
    parts = new Map(items.map((item) => [keyOf(item), old.get(keyOf(item)) ?? make(item)]));
    for (const [key, part] of old) if (!parts.has(key)) part.node.remove();
    items.forEach((item, index) => {
      const { node, show } = parts.get(keyOf(item));
      const there = parent.children[index] ?? null;
      if (there !== node) parent.insertBefore(node, there);
      show?.(item);
    });
  };
}

function options(select) {
  return list(select, String, ([value, text]) => ({ node: element("option", { value }, text) }));
}
