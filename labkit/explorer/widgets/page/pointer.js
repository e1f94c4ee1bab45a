// Reading a figure with the pointer or the keyboard, and going one level down and back.

const SPOTS_REST_MS = 120; // how long the controls must be still before the spots are asked for
const FIGURE_KEYS =
  "Figure. Arrows move among its points, Page Down goes to the next curve or panel, H and L to " +
  "the highest and lowest. Enter opens a point, and Escape goes back.";

// `trail` goes above the frame, which holds the picture and is of its size.
function pointerOn(connection, frame, picture) {
  const outline = box("labkit-spot");
  const tip = box("labkit-tip");
  const spoken = element("div", { className: "labkit-spoken", ariaLive: "polite" });
  const path = element("span");
  const goBack = () => connection.request("figure", "back");
  const back = button("Back", goBack, "Return to the view above this one (Escape)");
  const below = element("span");
  const trail = box("labkit-trail", back, path, below);
  const showBelow = list(below, JSON.stringify, ({ name, value }) => {
    const ask = () => connection.request("figure", "open", { name });
    return { node: button(`Open ${value}`, ask, "Show it in place of this figure") };
  });
  frame.append(outline, tip, spoken);
  Object.assign(frame, { tabIndex: 0, role: "application", ariaLabel: FIGURE_KEYS });
  frame.dataset.lmSuppressShortcuts = "true"; // JupyterLab's own keys
  const level = connection.state.trail.length;
  let marks = []; // of the picture on screen, and none while it is out of date
  let spot = null;
  let pointer = null; // its last event, while it is over the picture
  let timer = null;
  let asked = 0;

  const choose = (chosen) => {
    spot = chosen;
    outline.hidden = tip.hidden = !spot;
    frame.style.cursor = opens(spot) ? "pointer" : "";
    if (!spot) return;
    const hint = opens(spot) ? `${pointer ? "Click" : "Enter"} to ${spot.mark.hint}` : "";
    const lines = [...readOut(spot), hint].filter(Boolean);
    setText(tip, lines.join("\n"));
    if (!pointer) setText(spoken, [spot.mark.panel, ...lines].join(". "));
    placeOutline(outline, spot);
    placeTip(tip, frame, pointer ? sharesOf(pointer) : middleOf(boxOf(spot)));
  };
  const sharesOf = ({ clientX, clientY }) => {
    const { left, top, width, height } = picture.getBoundingClientRect();
    return [(clientX - left) / width, (clientY - top) / height];
  };
  const follow = (event) => {
    pointer = event;
    choose(event && spotAt(marks, ...sharesOf(event), picture.getBoundingClientRect()));
  };
  const open = () => {
    if (!opens(spot)) return;
    const values = { picture: connection.spots.picture, mark: spot.mark.number, spot: spot.index };
    connection.leftFrom[level] = pointer ? null : values;
    connection.request("figure", "open", values);
  };
  const comeBackTo = (left) => {
    const mark = marks.find(({ number }) => number === left?.mark);
    return mark?.uses[left.spot] ? { mark, index: left.spot } : null;
  };
  const onKey = (event) => {
    const { key, shiftKey, ctrlKey, metaKey, altKey } = event;
    if (ctrlKey || metaKey || altKey || (shiftKey && key === "Enter")) return;
    const next = marks.length && spotAfter(marks, spot, key, shiftKey ? 10 : 1);
    if (next) {
      pointer = null;
      choose(next);
      outline.scrollIntoView({ block: "nearest" });
    } else if (key === "Enter") open();
    else if (key !== "Escape" && key !== "Backspace") return;
    else if (level) goBack();
    else choose(null);
    event.preventDefault();
  };
  frame.addEventListener("keydown", onKey);
  frame.addEventListener("pointermove", follow);
  frame.addEventListener("pointerleave", () => follow(null));
  frame.addEventListener("blur", () => pointer || choose(null));
  frame.addEventListener("click", (event) => {
    follow(event);
    open();
  });
  const ask = () => {
    asked = connection.state.picture;
    connection.request("spots", "spots");
  };
  choose(null);
  return {
    trail,
    free: () => clearTimeout(timer),
    show(state) {
      back.hidden = path.hidden = !level;
      trail.hidden = !level && !state.openings.length;
      setText(path, [...state.trail, state.study].join(" › "));
      showBelow(state.openings);
      const isLive = state.current && !connection.busy && !connection.ended;
      const areHere = connection.spots?.picture === state.picture;
      clearTimeout(timer);
      if (isLive && !areHere && asked !== state.picture) timer = setTimeout(ask, SPOTS_REST_MS);
      const shown = isLive && areHere ? connection.spots.marks : [];
      frame.classList.toggle("labkit-pointable", shown.length > 0);
      if (shown === marks || !(shown.length || marks.length)) return;
      marks = shown;
      if (pointer || !marks.length) return follow(pointer);
      choose(comeBackTo(connection.leftFrom.splice(level)[0]));
    },
  };
}

function middleOf([left, top, right, bottom]) {
  return [(left + right) / 2, (top + bottom) / 2];
}

function placeOutline(outline, spot) {
  const [left, top, right, bottom] = boxOf(spot);
  const [x, y] = middleOf([left, top, right, bottom]);
  const shares = { left: x, top: y, width: right - left, height: bottom - top };
  for (const [key, share] of Object.entries(shares)) outline.style[key] = `${100 * share}%`;
  outline.classList.toggle("labkit-point", left === right);
}

// It stands on the side that has more room, and inside the picture.
function placeTip(tip, { clientWidth, clientHeight }, [x, y]) {
  const start = (share, room, size) =>
    Math.max(0, Math.min(room - size, share * room + (share > 0.5 ? -size - 14 : 14)));
  tip.style.left = `${start(x, clientWidth, tip.offsetWidth)}px`;
  tip.style.top = `${start(y, clientHeight, tip.offsetHeight)}px`;
}
