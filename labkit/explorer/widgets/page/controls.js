// The settings' controls. Each maker returns {node, show}.

function settingControl(connection, { name, title, help, kind, group }) {
  const place = `control:${name}`;
  const move = (value) => connection.request(place, "move", { name, value });
  const { inputs, show } = { checkbox, menu, openMenu, text, slider }[kind](move);
  const row = box(`labkit-row labkit-as-${kind}`, element("span", {}, title), ...inputs);
  const heading = element("b", { className: "labkit-group" }, group);
  const node = placed(place, box(`labkit-control labkit-${name}`, heading, row));
  const label = group ? `${group}: ${title}` : title;
  node.title = help;
  node.classList.toggle("labkit-grouped", Boolean(group));
  for (const input of inputs) {
    input.title = help;
    input.ariaLabel = input.classList.contains("labkit-typed") ? `${label}, typed` : label;
  }
  return {
    node,
    show(control) {
      for (const input of inputs) input.disabled = control.swept;
      node.classList.toggle("labkit-swept", control.swept);
      if (heading.hidden === control.heads) heading.hidden = !control.heads;
      show(control);
    },
  };
}

function checkbox(move) {
  const input = element("input", { type: "checkbox", onchange: () => move(input.checked) });
  return { inputs: [input], show: ({ value }) => (input.checked = value) };
}

function menu(move) {
  const select = element("select", { onchange: () => move(select.value) });
  const showOptions = options(select);
  return {
    inputs: [select],
    show({ entries, value }) {
      showOptions(entries.map((entry) => [entry, String(entry) || "(choose)"]));
      if (select.value !== String(value)) select.value = value;
    },
  };
}

// A field with a menu beside it. A datalist would hide every entry but those like the text.
function openMenu(move) {
  const field = textField(move, { className: "labkit-typed" });
  const offered = menu(move);
  return {
    inputs: [field, ...offered.inputs],
    show(control) {
      field.show(control.value);
      offered.show(control);
    },
  };
}

function text(move) {
  const input = textField(move);
  return { inputs: [input], show: ({ value }) => input.show(value) };
}

// What is typed beside it goes to the kernel as it is. Only the handle keeps to the steps.
function slider(move) {
  const range = element("input", { type: "range" });
  const readout = textField(move, { className: "labkit-readout labkit-typed" });
  let scale = null;
  // A logarithmic slider of whole numbers goes by powers of two, with 0 one step below 1.
  const doubles = () => scale.log && scale.whole;
  const position = (value) => {
    if (doubles()) return Math.max(-1, Math.log2(value));
    return scale.log ? Math.log10(value) : value;
  };
  const valueAt = (at) => {
    if (doubles()) return Math.floor(2 ** Math.round(at));
    if (scale.log) return Number((10 ** at).toPrecision(3));
    const steps = Math.round((at - scale.low) / scale.step);
    return Number((scale.low + steps * scale.step).toFixed(10));
  };
  range.oninput = () => {
    const value = Math.min(scale.high, Math.max(scale.low, valueAt(range.valueAsNumber)));
    readout.show(String(value));
    move(value);
  };
  return {
    inputs: [range, readout],
    show(control) {
      scale = control;
      const { low, high, step, log, value } = control;
      // With a step, the browser would put the handle on the nearest one.
      const onStep = (!log || doubles()) && valueAt(position(value)) === value;
      const steps = onStep ? step : "any";
      const wanted = { step: steps, min: position(low), max: position(high) };
      // Each write lays the slider out again, even of the same value.
      for (const [key, to] of Object.entries({ ...wanted, value: position(value) })) {
        if (range[key] !== String(to)) range[key] = to;
      }
      readout.show(String(value));
    },
  };
}
