// Zoom and hover. The page is whole without them.
(() => {
  const timeline = document.getElementById("timeline");
  const [low, high, left, span] = ["low", "high", "left", "span"].map((key) => Number(timeline.dataset[key]));
  const SVG = "http://www.w3.org/2000/svg";
  const add = (id, text = "") => Object.assign(timeline.appendChild(document.createElement("div")), { id, textContent: text });
  const tip = add("tip"), brush = add("brush");
  add("hint", "Drag to zoom, and double-click to zoom out.");
  let from = 0, to = span, pressed = null;

  const timeAt = (x) => low + (x / span) * (high - low);
  const under = (event) => {
    const box = timeline.querySelector("svg").getBoundingClientRect();
    const share = (((event.clientX - box.left) / box.width) * 1000 - left) / span;
    return from + Math.min(1, Math.max(0, share)) * (to - from);
  };
  const clock = (t, step) => {
    const text = (t % 60).toFixed(Math.max(0, -Math.floor(Math.log10(step))));
    const parts = [t >= 3600 && `${Math.floor(t / 3600)} h`, t % 3600 >= 60 && `${Math.floor((t % 3600) / 60)} min`];
    return [...parts, (Number(text) || t < 60) && `${text} s`].filter(Boolean).join(" ");
  };

  function show(start, end) {
    [from, to] = [start, end];
    timeline.classList.toggle("zoomed", to - from < span / 5);
    for (const marks of timeline.querySelectorAll(".marks")) {
      marks.setAttribute("viewBox", `${from} 0 ${to - from} ${marks.getAttribute("height")}`);
    }
    const rough = (timeAt(to) - timeAt(from)) / 8;
    const steps = [0.001, 0.01, 0.1, 1, 10].flatMap((unit) => [unit, 2 * unit, 5 * unit]).slice(0, -1);
    const step = [...steps, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400].find((each) => each >= rough) ?? rough;
    for (const axis of timeline.querySelectorAll(".axis")) {
      axis.replaceChildren();
      for (let n = Math.ceil(timeAt(from) / step); n * step <= timeAt(to); n++) {
        const label = axis.appendChild(document.createElementNS(SVG, "text"));
        const x = left + (span * (n * step - timeAt(from))) / (timeAt(to) - timeAt(from));
        Object.entries({ x, y: 14, "text-anchor": "middle" }).forEach((each) => label.setAttribute(...each));
        label.textContent = clock(n * step, step);
      }
    }
    timeline.querySelectorAll(".grid").forEach((grid) => grid.remove());
  }

  // The browser's own tooltips are slow, and would show as well.
  for (const title of timeline.querySelectorAll("title")) {
    title.parentNode.dataset.title = title.textContent;
    title.remove();
  }
  timeline.addEventListener("mousedown", (event) => {
    event.preventDefault();
    pressed = { x: under(event), pixel: event.clientX };
  });
  timeline.addEventListener("mousemove", (event) => {
    const title = event.target.closest("[data-title]")?.dataset.title;
    tip.textContent = [clock(timeAt(under(event)), 0.01), title].filter(Boolean).join(" · ");
    tip.style.cssText = `display:block;left:${Math.min(event.clientX + 14, innerWidth - 330)}px;top:${event.clientY + 14}px`;
    if (pressed) {
      const edge = Math.min(pressed.pixel, event.clientX) - timeline.getBoundingClientRect().left + timeline.scrollLeft;
      brush.style.cssText = `display:block;left:${edge}px;width:${Math.abs(event.clientX - pressed.pixel)}px`;
    }
  });
  timeline.addEventListener("mouseleave", () => (tip.style.display = "none"));
  addEventListener("mouseup", (event) => {
    const ends = pressed && [pressed.x, under(event)].sort((a, b) => a - b);
    if (ends && Math.abs(event.clientX - pressed.pixel) > 4 && ends[1] - ends[0] > 0.02) show(...ends);
    pressed = null;
    brush.style.display = "none";
  });
  timeline.addEventListener("dblclick", () => show(0, span));
})();
