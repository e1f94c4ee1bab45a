// The settings' controls and the sweep form. Each maker returns {node, show}.

function settingControl(connection, { name, title, help, kind }) {
  const place = `control:${name}`;
  const move = (value) => connection.request(place, "move", { name, value });
  const { inputs, show } = { checkbox, menu, text, slider }[kind](move, title);
  const row = box("labkit-row", element("span", {}, title), ...inputs);
  const node = placed(place, box(`labkit-control labkit-${name}`, row));
  node.title = help;
  for (const input of inputs) input.ariaLabel ||= title;
  return {
    node,
    show(control) {
      for (const input of inputs) input.disabled = control.swept;
      node.classList.toggle("labkit-swept", control.swept);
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

function text(move) {
  const input = textField(move);
  return { inputs: [input], show: ({ value }) => input.show(value) };
}

// What is typed beside it goes to the kernel as it is. Only the handle keeps to the steps.
function slider(move, title) {
  const range = element("input", { type: "range" });
  const readout = textField(move, { className: "labkit-readout", ariaLabel: `${title}, typed` });
  let scale = null;
  const position = (value) => (scale.log ? Math.log10(value) : value);
  const onStep = (value) => {
    const steps = Math.round((value - scale.low) / scale.step);
    return Number((scale.low + steps * scale.step).toFixed(10));
  };
  range.oninput = () => {
    const at = range.valueAsNumber;
    const near = scale.log ? Number((10 ** at).toPrecision(3)) : onStep(at);
    const value = Math.min(scale.high, Math.max(scale.low, near));
    readout.show(String(value));
    move(value);
  };
  return {
    inputs: [range, readout],
    show(control) {
      scale = control;
      const { low, high, step, log, value } = control;
      // With a step, the browser would put the handle on the nearest one.
      const steps = log || onStep(value) !== value ? "any" : step;
      const wanted = { step: steps, min: position(low), max: position(high) };
      // Each write lays the slider out again, even of the same value.
      for (const [key, to] of Object.entries({ ...wanted, value: position(value) })) {
        if (range[key] !== String(to)) range[key] = to;
      }
      readout.show(String(value));
    },
  };
}

function sweepForm(connection) {
  let settings = [];
  let shownOver = "";
  const sweep = (over) => connection.request("sweep", "sweep", { over });
  const run = () => {
    const chosen = lines.filter(({ select }) => select.value);
    sweep(Object.fromEntries(chosen.map(({ select, field }) => [select.value, field.value])));
  };
  const lines = ["Setting", "and setting"].map((title) => {
    const field = element("input", { type: "text", placeholder: "with commas between" });
    const select = element("select");
    onEnter(field, run);
    select.onchange = () => {
      field.value = settings.find(({ name }) => name === select.value)?.values ?? "";
    };
    const rows = [labelled(title, select), labelled("Values", field)];
    return { select, field, rows, showOptions: options(select) };
  });
  const stop = button("Single result", () => sweep(null));
  const node = element("details", { className: "labkit-sweep" }, element("summary", {}, "Sweep"));
  node.append(...lines.flatMap(({ rows }) => rows));
  node.append(box("labkit-buttons", button("Run sweep", run), stop));
  return {
    node: placed("sweep", node),
    show({ over, settings: offered }) {
      settings = offered;
      node.hidden = !settings.length;
      stop.disabled = !over.length;
      const entries = [["", "(none)"], ...settings.map(({ name, title }) => [name, title])];
      for (const { showOptions } of lines) showOptions(entries);
      if (shownOver === JSON.stringify(over)) return;
      shownOver = JSON.stringify(over);
      lines.forEach(({ select, field }, index) => {
        select.value = over[index]?.name ?? "";
        field.value = over[index]?.values ?? "";
      });
    },
  };
}
