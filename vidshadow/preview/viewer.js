// Draws a frame with its wipe, outlines and click markers, and handles zooming, panning and clicking.

const DRAG_THRESHOLD_PIXELS = 4;
const SAME_FRAME_SECONDS = 0.001;

export const getElement = id => document.getElementById(id);
export const getChoice = name => document.querySelector(`[name=${name}]:checked`).value;
export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

export function createElement(tagName, className, style) {
  const element = Object.assign(document.createElement(tagName), {className});
  Object.assign(element.style, style);
  return element;
}

function createPolygon(points) {
  const polygon = document.createElementNS(getElement("outlines").namespaceURI, "polygon");
  polygon.setAttribute("points", points.join(" "));
  return polygon;
}

export class Viewer {
  frame = null;
  clicks = [];
  #clip;
  #wipeFraction = 0.5;
  #stage = getElement("stage");
  #picture = getElement("picture");

  // onClick receives x and y as fractions of the frame's size. onResize is called when getMaxSide() may have changed.
  constructor(clip, {onClick, onResize}) {
    this.#clip = clip;
    this.#updateSize();
    new ResizeObserver(() => { this.#updateSize(); onResize(); }).observe(this.#stage);
    this.#picture.onpointerdown = event => event.button === 0 && this.#trackPointer(event, onClick);
    this.#stage.addEventListener("wheel", event => this.#stage.scrollBy(event.deltaX, event.deltaY), {passive: true});
  }

  // Returns the longest side that the picture occupies, in device pixels.
  getMaxSide() {
    const displayedSide = Math.max(this.#picture.offsetWidth, this.#picture.offsetHeight) * devicePixelRatio;
    return clamp(Math.ceil(displayedSide), 16, Math.max(this.#clip.width, this.#clip.height, 16));
  }

  // Applies the zoom choice, keeping the point under the pointer, or else the center, in the middle of the stage.
  applyZoom(pointerEvent) {
    const {x, y} = pointerEvent ? this.#getPosition(pointerEvent) : {x: 0.5, y: 0.5};
    this.#updateSize();
    const stage = this.#stage;
    stage.scrollTo(x * stage.scrollWidth - stage.clientWidth / 2, y * stage.scrollHeight - stage.clientHeight / 2);
  }

  drawFrame(frame = this.frame) {
    if (!(this.frame = frame)) return;
    const canvas = getElement("canvas"), context = canvas.getContext("2d"), view = getChoice("view");
    const {width, height} = frame.before;
    Object.assign(canvas, {width, height});
    context.drawImage(frame.after, 0, 0);
    const beforeWidth = Math.round(width * ({before: 1, wipe: this.#wipeFraction}[view] ?? 0));
    if (beforeWidth) context.drawImage(frame.before, 0, 0, beforeWidth, height, 0, 0, beforeWidth, height);
    Object.assign(canvas.dataset, {time: frame.time, revision: frame.revision, refined: frame.is_refined});
    getElement("wipe").hidden = view !== "wipe";
    getElement("wipe").style.left = `${100 * this.#wipeFraction}%`;

    const showsOutlines = getElement("shows-outlines").checked;
    for (const [name, polygons] of Object.entries(frame.outlines)) {
      document.querySelector(`#outlines .${name}`).replaceChildren(...(showsOutlines ? polygons : []).map(createPolygon));
    }
    const markers = this.clicks
      .filter(click => showsOutlines && isShownAt(frame, click.time))
      .map(click => createElement("i", click.action, {left: `${100 * click.x}%`, top: `${100 * click.y}%`}));
    getElement("markers").replaceChildren(...markers);
  }

  #updateSize() {
    const {width, height} = this.#clip;
    const fitScale = Math.min(this.#stage.clientWidth / width, this.#stage.clientHeight / height);
    const scale = getChoice("zoom") === "fit" ? fitScale : 1 / devicePixelRatio;
    Object.assign(this.#picture.style, {width: `${width * scale}px`, height: `${height * scale}px`});
  }

  #getPosition(event) {
    const {left, top, width, height} = this.#picture.getBoundingClientRect();
    return {x: clamp((event.clientX - left) / width, 0, 1), y: clamp((event.clientY - top) / height, 0, 1)};
  }

  // A drag moves the wipe if it starts on it, and pans otherwise. A press without a drag is a click.
  #trackPointer(downEvent, onClick) {
    const picture = this.#picture, {scrollLeft, scrollTop} = this.#stage;
    const movesWipe = getElement("wipe").contains(downEvent.target);
    let isDragging = false;
    picture.setPointerCapture(downEvent.pointerId);
    picture.onpointermove = event => {
      const dx = event.clientX - downEvent.clientX, dy = event.clientY - downEvent.clientY;
      isDragging ||= Math.hypot(dx, dy) > DRAG_THRESHOLD_PIXELS;
      if (!isDragging) return;
      if (movesWipe) {
        this.#wipeFraction = this.#getPosition(event).x;
        this.drawFrame();
      } else {
        picture.classList.add("is-panning");
        this.#stage.scrollTo(scrollLeft - dx, scrollTop - dy);
      }
    };
    picture.onpointerup = picture.onpointercancel = event => {
      picture.onpointermove = picture.onpointerup = picture.onpointercancel = null;
      picture.classList.remove("is-panning");
      if (!isDragging && event.type === "pointerup") onClick(this.#getPosition(event));
    };
  }
}

export function isShownAt(frame, time) {
  return frame.time <= time + SAME_FRAME_SECONDS && time + SAME_FRAME_SECONDS < (frame.next_time ?? Infinity);
}
