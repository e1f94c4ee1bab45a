// The sweep form: what to vary, the number to plot, the seeds, and the named cases.

function sweepForm(connection) {
  let settings = [];
  let described = "";
  let shown = "";
  const ask = (action, values) => connection.request("sweep", action, values);
  const run = () => {
    const chosen = lines.filter(({ select }) => select.value);
    const over = Object.fromEntries(chosen.map(({ select, field }) => [select.value, field.value]));
    ask("sweep", { over, y: number.value, seeds: seedsRow.hidden ? "" : seeds.value });
  };
  const lines = ["Setting", "and setting"].map((title) => {
    const field = element("input", { type: "text", placeholder: "with commas between" });
    const select = element("select");
    onEnter(field, run);
    select.onchange = () => {
      field.value = settings.find(({ name }) => name === select.value)?.values ?? "";
    };
    const rows = [
      labelled(title, select, "A setting to vary"),
      labelled("Values", field, "The values that it takes, with commas between"),
    ];
    return { select, field, rows, showOptions: options(select) };
  });
  const number = element("select");
  const showNumbers = options(number);
  const seeds = element("input", { type: "text", placeholder: "such as 5" });
  const seedsRow = labelled("Seeds", seeds, "How many draws of synthetic data make each band");
  onEnter(seeds, run);
  const cases = casesPart(ask);
  const stop = button("Single result", () => ask("sweep", { over: null }), "Leave the sweep");
  const node = foldout(
    "Sweep",
    "Plot a number against one or two settings",
    ...lines.flatMap(({ rows }) => rows),
    labelled("Y axis", number, "The number to plot"),
    seedsRow,
    cases.node,
    box("labkit-buttons", button("Run sweep", run, "Compute each point, and plot them"), stop),
  );
  node.className = "labkit-sweep";
  return {
    node: placed("sweep", node),
    show({ sweep }) {
      if (described === JSON.stringify(sweep)) return; // as at each move of a slider
      described = JSON.stringify(sweep);
      const entries = (items) => items.map(({ name, title }) => [name, title]);
      settings = sweep.settings;
      node.hidden = !settings.length;
      stop.disabled = !sweep.over.length;
      seedsRow.hidden = !settings.some(({ name }) => name === "seed");
      for (const { showOptions } of lines) showOptions([["", "(none)"], ...entries(settings)]);
      showNumbers([["", "(the headline)"], ...entries(sweep.numbers)]);
      cases.show(sweep.cases);
      // The fields keep what is being filled in, until the kernel holds another sweep.
      const held = JSON.stringify([sweep.over, sweep.y, sweep.seeds]);
      if (shown === held) return;
      shown = held;
      if (!sweep.over.length) return;
      lines.forEach(({ select, field }, index) => {
        select.value = sweep.over[index]?.name ?? "";
        field.value = sweep.over[index]?.values ?? "";
      });
      [number.value, seeds.value] = [sweep.y, sweep.seeds];
    },
  };
}

function casesPart(ask) {
  const help = "A case is a curve. Set the controls, give them a name, and add it";
  const field = element("input", { type: "text", placeholder: "a name for this view" });
  const add = () => {
    ask("add case", { name: field.value });
    field.value = "";
  };
  onEnter(field, add);
  const added = box("labkit-cases");
  const show = list(added, JSON.stringify, ({ name, settings }) => {
    const remove = button("×", () => ask("remove case", { name }), "Remove this case");
    remove.ariaLabel = `Remove ${name}`;
    return { node: box("labkit-case", element("span", { title: settings }, name), remove) };
  });
  const buttons = box("labkit-buttons", button("Add case", add, help));
  return { node: box("", labelled("Case", field, help), buttons, added), show };
}
