// A slot of "Your own files": a path, an upload, or a printed tensor that is pasted.

const PIECE = 4 * 2 ** 20; // Jupyter drops the connection on a message over 10 MiB
const FIELD_HINTS = {
  path: "on the server",
  name: "if the file has several",
  dtype: "for raw .bin",
  shape: "such as 512x4096",
  header: "true or false, for a table",
  index: "true or false, for a table",
};
const FIELD_HELP = {
  path: "The path of a file or folder, on the machine that runs the notebook",
  name: "Which tensor to read, if the file holds several",
  dtype: "The type of a raw file's values, such as fp16",
  shape: "The shape of a raw file's tensor",
  header: "Whether a table's first row holds names",
  index: "Whether a table's first column holds names",
};

function slotForm(connection, { name, tensor }) {
  const place = `slot:${name}`;
  const ask = (action, values, buffers) =>
    connection.request(place, action, { slot: name, ...values }, buffers);
  // Only what was typed is sent. The other fields may still show the options of the last file.
  const load = (typed) => ask("load", { fields: typed });
  const field = (key) =>
    textField((text) => load({ [key]: text }), { placeholder: FIELD_HINTS[key] });
  const keys = tensor ? Object.keys(FIELD_HINTS) : ["path"];
  const fields = Object.fromEntries(keys.map((key) => [key, field(key)]));

  const upload = async (file) => {
    const about = { file: file.name, size: file.size };
    const failed = () => connection.private.errors.some((e) => e.place === place && !e.lasting);
    uploadButton.disabled = true;
    try {
      for (let start = 0; start < Math.max(file.size, 1); start += PIECE) {
        uploadButton.textContent = `${Math.floor((100 * start) / (file.size || 1))}%`;
        const piece = await file.slice(start, start + PIECE).arrayBuffer();
        await ask("upload", { ...about, start }, [piece]);
        if (failed() || connection.ended) break;
      }
    } catch {
      await ask("unreadable", about);
    }
    Object.assign(uploadButton, { textContent: "Upload", disabled: false });
  };
  const chooser = element("input", { type: "file", hidden: true });
  chooser.onchange = () => {
    const [file] = chooser.files;
    chooser.value = "";
    if (file) upload(file);
  };
  const uploadButton = button("Upload", () => chooser.click(), "Send a file from this computer");

  const pasted = element("textarea", { rows: 2, spellcheck: false, ariaLabel: "Paste" });
  pasted.placeholder = "or paste a printed tensor";
  pasted.title = "Paste what print shows of a whole tensor or array";
  const usePasted = () => {
    if (pasted.value.trim()) upload(new File([pasted.value], `pasted-${name}.txt`));
    pasted.value = "";
  };
  pasted.onblur = usePasted;
  pasted.oninput = ({ inputType }) => {
    if (inputType === "insertFromPaste") usePasted();
  };

  const holds = element("span");
  const doubts = box("labkit-doubts");
  const reload = button("Load", () => load({}), "Read the file again");
  const transpose = button("Transpose", () => ask("transpose"), "Swap its last two axes");
  const clear = button("Clear", () => ask("clear"), "Take this input away");
  transpose.hidden = pasted.hidden = !tensor;
  const node = box(
    `labkit-slot labkit-slot-${name}`,
    box("labkit-holds", element("b", {}, name), holds),
    doubts,
    ...keys.map((key) => labelled(key[0].toUpperCase() + key.slice(1), fields[key], FIELD_HELP[key])),
    pasted,
    box("labkit-buttons", reload, uploadButton, transpose, clear, chooser),
  );
  return {
    node: placed(place, node),
    show(slot) {
      const known = connection.private.slots[name];
      setText(holds, `${slot.hint && ` (${slot.hint})`}: ${slot.holds}`);
      setText(doubts, known?.doubts.join("\n") ?? "");
      clear.disabled = transpose.disabled = !slot.filled;
      if (known) for (const key of keys) fields[key].show(known.fields[key]);
    },
  };
}
