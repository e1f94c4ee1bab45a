// One explorer's line to the kernel: what it last said, and the requests that wait for it.

const KERNEL_GONE =
  "The kernel that ran this explorer has stopped or restarted. Run the cell again for the sliders.";

class Connection {
  listeners = new Set();
  private = { code: "", errors: [], listings: [], slots: {} };
  percent = null;
  ended = ""; // why it no longer works
  spots = null; // {picture, marks}, of the last picture that they were asked for
  leftFrom = []; // by level: the spot at which the keyboard went down
  lastPlace = ""; // of the last thing that the user did on this page
  #queue = []; // the first is with the kernel
  #id = Math.random(); // so that only the page that asked saves a download

  constructor(channel) {
    this.channel = channel;
    channel.on("change", () => this.#tell());
    channel.on("msg:custom", (message, buffers) => this.#receive(message, buffers));
    channel.on("comm_live_update", () => channel.comm_live || this.#end(KERNEL_GONE));
    this.#watchKernel(channel.widget_manager.context?.sessionContext);
    if (channel.comm_live) this.#greet();
    else this.#end(KERNEL_GONE);
  }

  get state() {
    return this.channel.get("state");
  }

  get picture() {
    return this.channel.get("picture");
  }

  // Whether the user waits for something.
  get busy() {
    return this.#queue.some(({ quiet }) => !quiet);
  }

  get kernelBusy() {
    return this.channel.widget_manager.kernel?.status === "busy";
  }

  // Resolves when the kernel has dealt with it. Of a drag's moves that wait, only the last is sent.
  request(place, action, values = {}, buffers = []) {
    if (this.ended) return Promise.resolve();
    const quiet = ["greet", "advise", "spots"].includes(action);
    if (!quiet) this.lastPlace = place;
    return new Promise((done) => {
      const last = this.#queue.length > 1 ? this.#queue.at(-1).message : {};
      if (action === "move" && last.action === "move" && last.place === place) {
        this.#queue.pop().done();
      }
      const message = { place, action, asker: this.#id, ...values };
      if (this.#queue.push({ message, buffers, quiet, done }) === 1) this.#sendFirst();
      this.#tell();
    });
  }

  #sendFirst() {
    const first = this.#queue[0];
    const status = async ({ content }) => {
      if (content.execution_state !== "idle") return;
      await this.channel.state_change;
      if (this.#queue[0] !== first) return;
      this.#queue.shift().done();
      if (this.#queue.length) this.#sendFirst();
      this.#tell();
    };
    try {
      this.channel.send(first.message, { iopub: { status } }, first.buffers);
    } catch {
      this.#end(KERNEL_GONE);
    }
  }

  #greet() {
    this.request("figure", "greet");
  }

  #receive(message, buffers) {
    if (message.private) this.private = message.private;
    if (message.spots) {
      this.spots = { picture: message.picture, marks: readMarks(message.spots, buffers) };
    }
    if ("percent" in message) this.percent = message.percent;
    if ("ended" in message) this.#end(message.ended);
    if (message.asker === this.#id) message.files.forEach((name, n) => saveFile(name, buffers[n]));
    this.#tell();
  }

  // ipywidgets notices only a restart that this page asked for.
  #watchKernel(session) {
    if (!session) return;
    const gone = () => this.#end(KERNEL_GONE);
    const slots = [
      [session.kernelChanged, gone],
      [session.statusChanged, (_, status) => /starting|dead/.test(status) && gone()],
      [session.iopubMessage, (_, { header }) => header.msg_type === "shutdown_reply" && gone()],
      [session.connectionStatusChanged, (_, status) => status === "connected" && this.#resume()],
    ];
    for (const [signal, slot] of slots) signal.connect(slot);
    this.stopWatching = () => slots.forEach(([signal, slot]) => signal.disconnect(slot));
  }

  // Answers are lost while the network is down, and the kernel may have changed meanwhile.
  async #resume() {
    const { kernel } = this.channel.widget_manager;
    const { content } = await kernel.requestCommInfo({ target_name: "jupyter.widget" });
    if (!(this.channel.model_id in content.comms)) return this.#end(KERNEL_GONE);
    this.#dropRequests();
    this.#greet();
  }

  #end(reason) {
    this.ended ||= reason || "This explorer is closed.";
    this.stopWatching?.();
    this.#dropRequests();
    this.#tell();
  }

  #dropRequests() {
    this.percent = null;
    for (const { done } of this.#queue.splice(0)) done();
  }

  #tell() {
    for (const listener of this.listeners) listener();
  }
}

function saveFile(name, data) {
  const link = element("a", { href: URL.createObjectURL(new Blob([data])), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}
