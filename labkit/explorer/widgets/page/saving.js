// What JupyterLab saves of an explorer: a still of PNG and plain text in place of its widget, and
// its view in the cell's metadata. No widget state is saved, and the page keeps its sliders.

const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";
const EXPLORERS = Symbol.for("labkit.explorers"); // each explorer has its own copy of this module

// `explorer` is {id, connection, shown}, where id is that of the widget that an output displays.
function saveWithNotebook(context, explorer) {
  const notebook = context?.model;
  if (!notebook?.cells) return;
  notebook[EXPLORERS] ??= startSaving(context);
  notebook[EXPLORERS].set(explorer.id, explorer);
}

function startSaving(context) {
  const explorers = new Map();
  const notebook = context.model;
  // JupyterLab has no hook for a notebook on its way to the server, and this makes what it sends.
  const toJSON = notebook.toJSON.bind(notebook);
  notebook.toJSON = () => withStills(toJSON(), explorers);
  context.saveState.connect((_, stage) => {
    if (stage !== "started") return;
    const displayed = displayedIn(toJSON());
    for (const [id, { connection }] of explorers) {
      if (connection.ended && !displayed.has(id)) explorers.delete(id);
    }
    const seen = [...explorers.values()].filter(({ id, shown }) => shown || displayed.has(id));
    for (const cell of notebook.cells) keepViews(cell, seen);
  });
  return explorers;
}

function keepViews(cell, explorers) {
  const own = explorers.map(({ connection }) => connection.state.saved);
  const views = [];
  for (const { cell: id, place, view } of own) if (id === cell.id) views[place] = view;
  const withoutGaps = Array.from(views, (view) => view ?? null);
  if (views.some(Boolean)) cell.setMetadata("labkit", { views: withoutGaps });
  else if (views.length && cell.getMetadata("labkit")) cell.deleteMetadata("labkit");
}

function withStills(json, explorers) {
  const displayed = displayedIn(json);
  // Those that are shown inside another widget, which stays as it is.
  const boxed = [...explorers.values()].filter(({ id, shown }) => shown && !displayed.has(id));
  const cells = json.cells.map((cell) => {
    if (!cell.outputs) return cell;
    const added = boxed.filter(({ connection }) => connection.state.saved.cell === cell.id);
    const renewed = added.map(({ id }) => id);
    const outputs = cell.outputs
      .filter((output) => !renewed.includes(output.metadata?.labkit?.still_of))
      .flatMap((output) => {
        const explorer = explorers.get(widgetOf(output));
        return explorer ? stillsOf(explorer) : output;
      });
    return { ...cell, outputs: [...outputs, ...added.flatMap(stillsOf)] };
  });
  return { ...json, cells };
}

function stillsOf({ id, connection }) {
  const bundles = [];
  if (connection.picture.byteLength) {
    bundles.push({ "image/png": base64(connection.picture), "text/plain": "<labkit figure>" });
  }
  bundles.push({ "text/plain": connection.state.saved.text });
  const metadata = { labkit: { still_of: id } };
  return bundles.map((data) => ({ output_type: "display_data", data, metadata }));
}

function displayedIn(json) {
  return new Set(json.cells.flatMap((cell) => cell.outputs ?? []).map(widgetOf));
}

function widgetOf(output) {
  return output.data?.[WIDGET_VIEW]?.model_id;
}

// Autosave skips a notebook that is not marked as changed.
function markChanges(context, { channel }) {
  channel.on("change", () => {
    const [before, now] = [channel.previous("state"), channel.get("state")];
    const differs = JSON.stringify(before.saved) !== JSON.stringify(now.saved);
    if (context?.model && (differs || channel.hasChanged("picture"))) context.model.dirty = true;
  });
}

function base64(view) {
  const bytes = new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}
