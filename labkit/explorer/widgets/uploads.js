// Sends a file in pieces, since Jupyter drops the connection on a message over 10 MiB.
const PIECE = 4 * 2 ** 20;

function render({ model, el }) {
  const input = Object.assign(document.createElement("input"), { type: "file", hidden: true });
  const button = document.createElement("button");
  const show = (text) => {
    button.textContent = text ?? "Upload";
    button.disabled = Boolean(text);
  };
  let file = null;
  const send = async (start) => {
    show(`${Math.floor((100 * start) / (file.size || 1))}%`);
    const piece = await file.slice(start, start + PIECE).arrayBuffer();
    model.send({ name: file.name, size: file.size, start }, undefined, [piece]);
  };
  const stop = () => {
    file = null;
    show();
  };
  // The kernel answers each piece with where to go on from, or with null when it wants no more.
  model.on("msg:custom", ({ next }) => (file && next !== null ? send(next).catch(stop) : stop()));
  input.onchange = () => {
    [file] = input.files;
    input.value = "";
    if (file) send(0).catch(stop);
  };
  button.className = "jupyter-button";
  button.onclick = () => input.click();
  el.classList.add("labkit-buttons");
  el.append(button, input);
  show();
}

export default { render };
