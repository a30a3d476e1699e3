// The frame slider of a cine loop. Each frame is prerendered in a <template>.
(() => {
  const FRAME_INTERVAL_MS = 80;
  const frames = document.querySelectorAll("template.frame");
  const [scan, slider, play, reported] = ["scan", "frame", "play", "reported"].map((id) =>
    document.getElementById(id),
  );
  let timer = null;

  function showFrame(position) {
    slider.value = position; // The slider clamps it.
    const [svg, caption] = frames[slider.value].content.cloneNode(true).children;
    // Reuse the <image>: a new element would be black until it is decoded.
    scan.querySelector("image").setAttribute("href", svg.querySelector("image").getAttribute("href"));
    scan.querySelector(".marks").replaceWith(svg.querySelector(".marks"));
    scan.querySelector("figcaption").replaceWith(caption);
    slider.setAttribute("aria-valuetext", caption.firstElementChild.textContent);
  }

  function setPlaying(playing) {
    clearInterval(timer);
    timer = playing ? setInterval(() => showFrame((slider.valueAsNumber + 1) % frames.length), FRAME_INTERVAL_MS) : null;
    play.setAttribute("aria-pressed", playing);
  }

  function pauseAtFrame(position) {
    setPlaying(false);
    showFrame(position);
  }

  slider.addEventListener("input", () => pauseAtFrame(slider.value));
  play.addEventListener("click", () => setPlaying(timer === null));
  reported.addEventListener("click", () => pauseAtFrame(slider.defaultValue));
  // Print the frame that the table describes.
  addEventListener("beforeprint", () => pauseAtFrame(slider.defaultValue));
  scan.addEventListener("wheel", (event) => {
    const next = slider.valueAsNumber + Math.sign(event.deltaY);
    if (next < 0 || next >= frames.length) return; // Past either end, scroll the page.
    event.preventDefault();
    pauseAtFrame(next);
  });
})();
