// The download buttons, with the choice of panel, width and text for a picture.

function downloadsPart(connection) {
  const panel = element("select");
  const showPanels = options(panel);
  const width = element("input", { type: "text", placeholder: "3.3 for a column" });
  const text = element("input", { checked: true });
  const withData = element("input");
  const dataHelp = "Also download the texts, tokens and tensors that a replay elsewhere needs";
  const dataChoice = ticked("Include my data", withData, dataHelp);
  const buttons = box("labkit-buttons");
  const showButtons = list(buttons, String, (kind) => {
    const ask = () => {
      const layout = { panel: panel.value, width: width.value, text: text.checked };
      connection.request("downloads", "download", { kind, inputs: withData.checked, layout });
    };
    const name = kind.toUpperCase();
    const node = button(name, ask, `Download as ${name}, computed on the whole data`);
    return { node, show: () => (node.disabled = !connection.state.current) };
  });
  const node = box(
    "labkit-downloads",
    element("b", {}, "Download"),
    labelled("Panel", panel, "The panel that a downloaded picture shows"),
    labelled("Width (in)", width, "The width of a downloaded picture, in inches"),
    ticked("With text", text, "Keep the title, summary and settings around a downloaded picture"),
    dataChoice,
    buttons,
  );
  return {
    node: placed("downloads", node),
    show({ slots, downloads, panels, current }) {
      dataChoice.hidden = !slots.length;
      showButtons(downloads);
      if (current) showPanels([["", "(all)"], ...panels.map((name) => [name, name])]);
    },
  };
}
