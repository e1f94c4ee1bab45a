// Draws an explorer from the kernel's description of it. The files here are joined into one module.

const REST_MS = 600; // how long the controls must be still before advice is asked for
const PATIENCE_MS = 600; // how long a figure waits for the next before it is greyed

// Each level is built anew, since another study has other controls.
function mountLevels(connection, parent) {
  const levelOf = ({ study, trail }) => `${study} ${trail.length}`;
  let level = levelOf(connection.state);
  let unmount = null;
  const follow = () => {
    if (level === levelOf(connection.state)) return;
    level = levelOf(connection.state);
    const hadFocus = parent.contains(document.activeElement);
    // Until the new picture has loaded, the notebook would shrink and scroll.
    parent.style.minHeight = `${parent.offsetHeight}px`;
    const release = () => (parent.style.minHeight = "");
    parent.addEventListener("load", release, { capture: true, once: true });
    unmount();
    unmount = mount(connection, parent);
    if (hadFocus) parent.querySelector(".labkit-frame").focus({ preventScroll: true });
  };
  connection.listeners.add(follow);
  unmount = mount(connection, parent);
  return () => {
    connection.listeners.delete(follow);
    unmount();
  };
}

function mount(connection, parent) {
  const parts = [offerPart, presetsPart, settingsPart, figurePart, advicePart, toolsPart];
  const made = [...parts, sweepForm, downloadsPart].map((part) => part(connection));
  const nodes = made.map(({ node }) => node);
  const [offer, presets, settings, figure, advice, tools, sweep, downloads] = nodes;
  const files = filesPart(connection);
  const desk = element("fieldset", {}, offer, presets);
  desk.className = connection.state.form ? "labkit-form" : "labkit-desk";
  if (connection.state.form) {
    // A form is read from top to bottom, and first says what it needs.
    const status = figure.querySelector("[data-place=figure]");
    desk.append(settings, status, files.node, figure, advice, tools, sweep, downloads);
  } else {
    desk.append(box("labkit-side", tools, settings, sweep, files.node, downloads), figure);
    figure.querySelector(".labkit-code").before(advice);
  }
  const ended = element("div", { className: "labkit-ended", role: "alert" });
  const root = box("labkit-explorer", ended, desk);
  // JupyterLab would take arrows and letters for commands. It keeps Ctrl+S and Shift+Enter.
  root.addEventListener("keydown", (event) => {
    const runsCell = event.shiftKey && event.key === "Enter";
    if (!(event.ctrlKey || event.metaKey || event.altKey || runsCell)) event.stopPropagation();
  });
  parent.append(root);

  const showErrors = errorsIn(connection, root);
  const show = () => {
    setText(ended, connection.ended);
    desk.disabled = Boolean(connection.ended);
    root.ariaBusy = String(connection.busy);
    for (const part of [...made, files]) part.show(connection.state);
    showErrors();
  };
  connection.listeners.add(show);
  show();
  return () => {
    connection.listeners.delete(show);
    for (const part of made) part.free?.();
    root.remove();
  };
}

function offerPart(connection) {
  const ask = (action) => () => connection.request("offer", action);
  const node = box(
    "labkit-offer",
    "This notebook was saved with another view.",
    button("Restore saved view", ask("restore"), "Bring back its settings, sweep, pin and files"),
    button("Forget it", ask("forget saved"), "Keep this view, and drop the saved one"),
  );
  return { node: placed("offer", node), show: ({ offer }) => (node.hidden = !offer) };
}

function presetsPart(connection) {
  const buttons = element("span");
  const claim = box("labkit-claim");
  const node = box("labkit-presets", element("b", {}, "Things to try:"), buttons, claim);
  const showButtons = list(buttons, nameOf, ({ name, claim }) => {
    const node = button(name, () => connection.request("presets", "preset", { name }), claim);
    return { node, show: ({ chosen }) => node.classList.toggle("mod-primary", chosen) };
  });
  return {
    node: placed("presets", node),
    show({ presets }) {
      node.hidden = !presets.length;
      showButtons(presets);
      setText(claim, presets.find(({ chosen }) => chosen)?.claim ?? "");
    },
  };
}

// Once no request waits, every control is set to what the kernel holds.
function settingsPart(connection) {
  const node = box("labkit-controls");
  const showControls = list(node, nameOf, (control) => settingControl(connection, control));
  return {
    node,
    show({ controls }) {
      if (!connection.busy || !node.children.length) showControls(controls);
    },
  };
}

function filesPart(connection) {
  const slots = box("labkit-slots");
  const node = foldout("Your own files", "Give a path, upload a file or paste a tensor", slots);
  const showSlots = list(slots, nameOf, (slot) => slotForm(connection, slot));
  node.open = connection.state.form || !connection.picture.byteLength;
  return {
    node,
    show(state) {
      node.hidden = !state.slots.length;
      if (!connection.busy || !slots.children.length) showSlots(state.slots);
    },
  };
}

function figurePart(connection) {
  const picture = element("img", { className: "labkit-picture" });
  const badge = box("labkit-badge");
  const frame = box("labkit-frame", picture, badge);
  const [status, code, table] = ["status", "code", "table"].map((name) => box(`labkit-${name}`));
  const node = box("labkit-figure", placed("figure", box("", status)), frame, code, table);
  const notes = box("labkit-notes");
  const listings = box("labkit-listings");
  let listed = "";
  frame.after(notes, listings);
  const pointer = pointerOn(connection, frame, picture);
  node.prepend(pointer.trail);
  let png = null;
  let columns = "";
  let timer = null;
  let overdue = false; // then the figure no longer passes for that of the controls
  const stopWaiting = () => {
    clearTimeout(timer);
    [timer, overdue] = [null, false];
  };
  const showFrame = () => {
    const { ended, percent, state } = connection;
    const stale = Boolean(ended) || !state.current;
    // Even greyed, a form's figure would name a cause for other files.
    picture.hidden = !png || (state.form && !state.current);
    frame.classList.toggle("labkit-stale", stale || overdue);
    const working = percent === null ? "Working…" : `Working: ${percent}%`;
    setText(badge, overdue ? working : stale && !picture.hidden ? "Last good figure" : "");
  };
  const becomeOverdue = () => {
    overdue = true;
    showFrame();
  };
  return {
    node,
    free() {
      URL.revokeObjectURL(picture.src);
      pointer.free();
    },
    show(state) {
      if (png !== connection.picture && connection.picture.byteLength) {
        URL.revokeObjectURL(picture.src);
        png = connection.picture;
        picture.src = URL.createObjectURL(new Blob([png], { type: "image/png" }));
        picture.alt = state.title;
        stopWaiting();
      }
      if (connection.busy || connection.percent !== null) {
        timer ??= setTimeout(becomeOverdue, PATIENCE_MS);
      } else {
        stopWaiting();
      }
      showFrame();
      pointer.show(state);
      setText(status, state.status);
      setText(notes, state.notes);
      setText(code, connection.private.code || state.code);
      const shown = state.current ? connection.private.listings : [];
      if (listed !== JSON.stringify(shown)) {
        listed = JSON.stringify(shown);
        listings.replaceChildren(...shown.flatMap(listingOf));
      }
      if (columns === JSON.stringify(state.table)) return;
      columns = JSON.stringify(state.table);
      table.replaceChildren(...tableOf(state.table));
    },
  };
}

function listingOf({ title, columns, marked }) {
  const tables = tableOf(columns);
  for (const at of marked) tables[0].rows[at + 1].classList.add("labkit-marked");
  return [element("b", {}, title), ...tables];
}

function tableOf(columns) {
  const values = Object.values(columns);
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const rows = (values[0] ?? []).map((_, n) => row("td", values.map((column) => column[n])));
  return rows.length ? [element("table", {}, row("th", Object.keys(columns)), ...rows)] : [];
}

function advicePart(connection) {
  const advise = () => connection.request("advice", "advise");
  const ask = button("Try remedies", advise, "Run each remedy on this data, and list their gains");
  const note = element("span");
  const buttons = element("span");
  const node = box("labkit-advice", element("b", {}, "Advice:"), note, ask, buttons);
  const showButtons = list(buttons, JSON.stringify, ({ label, gain }) => {
    const apply = () => connection.request("advice", "remedy", { label });
    return { node: button(`${label}: ${gain}`, apply, "Apply it. It was tried on this data.") };
  });
  let timer = null;
  // Advice would take the processor from a cell that is running.
  const adviseAtRest = () => {
    timer = setTimeout(() => (connection.kernelBusy ? adviseAtRest() : advise()), REST_MS);
  };
  return {
    node: placed("advice", node),
    free: () => clearTimeout(timer),
    show({ advice }) {
      const stage = connection.busy || connection.ended ? "" : advice?.stage;
      const remedies = stage === "ready" ? advice.remedies : [];
      const notes = { working: "trying remedies…", ready: "none of the remedies gains here." };
      node.hidden = !advice;
      ask.hidden = stage !== "on request";
      setText(note, remedies.length ? "" : (notes[stage] ?? ""));
      showButtons(remedies);
      clearTimeout(timer);
      if (stage === "wanted") adviseAtRest();
    },
  };
}

function toolsPart(connection) {
  const tool = (text, action, help) =>
    button(text, () => connection.request("tools", action), help);
  const run = tool("Run", "run", "Compute the figure with these settings");
  const whole = tool("Compute all", "compute all", "Use the whole data in place of a sample");
  const pin = tool("Pin", "pin", "Keep this view beside the next ones");
  const reset = tool("Reset", "reset", "Go back to the view that it opened with");
  const more = tool("More panels", "more panels", "Show the next panels. Downloads have them all");
  const buttons = box("labkit-buttons", run, whole, pin, reset, more);
  return {
    node: placed("tools", box("labkit-tools", buttons)),
    show(state) {
      run.hidden = !state.slow;
      whole.hidden = !state.preview;
      pin.disabled = !state.current && !state.pinned;
      setText(pin, state.pinned ? "Unpin" : "Pin");
      more.hidden = !state.screen;
      setText(more, `More panels (${state.screen})`);
    },
  };
}

// Each error goes under the control that caused it, and a new one is scrolled into view.
function errorsIn(connection, root) {
  const shown = new Map();
  const homeOf = (place) => {
    const own = (node) => node.dataset.place === place;
    const home = [...root.querySelectorAll("[data-place]")].find(own);
    return home?.closest("[hidden], details:not([open])") ? null : home;
  };
  const make = ({ place, text, lasting }) => {
    const node = element("div", { className: "labkit-error", role: "alert" }, box("", text));
    const dismiss = () => connection.request(place, "dismiss");
    if (!lasting) node.append(button("Dismiss", dismiss, "Close this message"));
    return node;
  };
  return () => {
    const errors = new Map(connection.private.errors.map((each) => [JSON.stringify(each), each]));
    for (const [key, node] of shown) if (!errors.has(key) && shown.delete(key)) node.remove();
    for (const [key, error] of errors) {
      const isNew = !shown.has(key);
      if (isNew) shown.set(key, make(error));
      const [node, home] = [shown.get(key), homeOf(error.place) ?? homeOf("figure")];
      if (node.parentNode !== home) home.append(node);
      if (isNew && error.place === connection.lastPlace) node.scrollIntoView({ block: "nearest" });
    }
  };
}

function nameOf({ name }) {
  return name;
}

export default () => {
  let opening = null;
  return {
    // This runs even for an output that is never scrolled into view, which must be saved too.
    initialize({ model }) {
      const manager = model.widget_manager;
      const channelId = model.get("_channel").replace("IPY_MODEL_", "");
      opening = manager.get_model(channelId).then((channel) => {
        const explorer = { id: model.get("_id"), connection: new Connection(channel), shown: 0 };
        saveWithNotebook(manager.context, explorer);
        markChanges(manager.context, explorer.connection);
        return explorer;
      });
      opening = opening.catch(() => null);
    },
    async render({ el }) {
      const explorer = await opening;
      if (!explorer) return el.append("This explorer is closed. Run the cell for the sliders.");
      const unmount = mountLevels(explorer.connection, el);
      explorer.shown += 1;
      return () => {
        explorer.shown -= 1;
        unmount();
      };
    },
  };
};
