// A button for each kind of export. The kernel answers a click with files, which are saved here.
function render({ model, el }) {
  const id = Math.random(); // so that only the view that was clicked saves the answer
  const draw = () => {
    const buttons = model.get("kinds").map((kind) => {
      const button = document.createElement("button");
      button.className = "jupyter-button";
      button.textContent = kind.toUpperCase();
      button.title = `Download as ${kind.toUpperCase()}, computed on the whole data`;
      button.disabled = model.get("disabled");
      button.onclick = () => model.send({ kind, id });
      return button;
    });
    el.replaceChildren(...buttons);
  };
  const save = (message, buffers) => {
    if (message.id !== id) return;
    message.names.forEach((name, index) => {
      const link = document.createElement("a");
      link.href = URL.createObjectURL(new Blob([buffers[index]]));
      link.download = name;
      link.click();
      setTimeout(() => URL.revokeObjectURL(link.href), 60000);
    });
  };
  el.classList.add("labkit-buttons");
  model.on("change:kinds change:disabled", draw);
  model.on("msg:custom", save);
  draw();
}

export default { render };
