// Fetches frames for the playhead: a draft at once and the refined frame after it, or a short loop to play.

import {clamp, getChoice, isShownAt} from "./viewer.js";

const LOOP_SECONDS = 2;
const MAX_LOOP_PIXELS = 150e6;
const REFINE_DELAY_MILLISECONDS = 200;
const TIME_STEP_SECONDS = 0.002;

const sleep = milliseconds => new Promise(resolve => setTimeout(resolve, milliseconds));

export async function callServer(path, body) {
  const options = body === undefined ? {} : {method: "POST", body: JSON.stringify(body)};
  const response = await fetch(path, options).catch(() => {
    throw new Error("The preview has stopped. Your clicks are saved; run vidshadow preview again to continue.");
  });
  if (!response.ok) throw new Error(await response.text() || response.statusText);
  return response.json();
}

function decodeJpeg(base64) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return createImageBitmap(new Blob([bytes], {type: "image/jpeg"}));
}

export class Player {
  time;
  // While playing, the start and end times of the frames loaded so far; otherwise null.
  loop = null;
  #clip;
  #viewer;
  #callbacks;
  #generation = 0;
  #pendingDraft = Promise.resolve();

  // callbacks: onChange() after time or loop changes, onStatus(text), onError(error).
  constructor(clip, viewer, callbacks) {
    this.#clip = clip;
    this.#viewer = viewer;
    this.#callbacks = callbacks;
    this.time = clip.start_time;
  }

  seekTo(time) {
    const {start_time: startTime, end_time: endTime} = this.#clip;
    this.time = clamp(time, startTime, Math.max(endTime - TIME_STEP_SECONDS, startTime));
    this.loop = null;
    this.reloadFrames();
  }

  // Steps by the displayed frame's own times, which also holds at a variable frame rate.
  stepFrame(direction) {
    const frame = this.#viewer.frame;
    if (!frame || !isShownAt(frame, this.time)) this.seekTo(this.time + direction / this.#clip.frame_rate);
    else this.seekTo(direction > 0 ? frame.next_time ?? frame.time : frame.time - TIME_STEP_SECONDS);
  }

  toggleLoop() {
    if (this.loop || this.#clip.is_photo) return this.seekTo(this.time);
    const start = Math.max(Math.min(this.time, this.#clip.end_time - LOOP_SECONDS), this.#clip.start_time);
    this.loop = {start, end: start};
    this.reloadFrames();
  }

  reloadFrames() {
    const generation = ++this.#generation, isCurrent = () => generation === this.#generation;
    this.#callbacks.onChange();
    (this.loop ? this.#playLoop(isCurrent) : this.#showFrame(isCurrent)).catch(this.#callbacks.onError);
  }

  // Resolves to null if the server dropped the request for a later one.
  async #fetchFrame(time, isRefined) {
    const frame = await callServer("frame", {
      time, is_refined: isRefined, max_side: this.#viewer.getMaxSide(), shows_matte: getChoice("view") === "matte",
    });
    if (frame) [frame.before, frame.after] = await Promise.all([frame.before, frame.after].map(decodeJpeg));
    return frame;
  }

  async #showFrame(isCurrent) {
    let frame;
    while (!frame?.is_exact) {
      // One draft at a time: while scrubbing, each is drawn, and the positions passed meanwhile are skipped.
      await this.#pendingDraft.catch(() => {});
      if (!isCurrent()) return;
      frame = await (this.#pendingDraft = this.#fetchFrame(this.time, false));
      if (!frame || this.loop) continue;
      this.#viewer.drawFrame(frame);
      this.#callbacks.onStatus(!frame.is_exact ? "Seeking…" : frame.is_refined ? "" : "Draft, refining…");
    }
    if (!isCurrent()) return;
    this.time = Math.max(frame.time, this.#clip.start_time);
    this.#callbacks.onChange();
    while (!frame?.is_refined) {
      await sleep(REFINE_DELAY_MILLISECONDS);
      if (!isCurrent()) return;
      frame = await this.#fetchFrame(this.time, true);
      if (!isCurrent()) return;
    }
    this.#viewer.drawFrame(frame);
    this.#callbacks.onStatus("");
  }

  async #playLoop(isCurrent) {
    const loop = this.loop, frames = [];
    const showFrame = frame => {
      this.time = frame.time;
      this.#viewer.drawFrame(frame);
      this.#callbacks.onChange();
    };
    this.#callbacks.onStatus("Loading the loop…");
    let time = loop.start, pixelCount = 0;
    while (time !== null && time < loop.start + LOOP_SECONDS && pixelCount < MAX_LOOP_PIXELS) {
      const frame = await this.#fetchFrame(time, true);
      if (!isCurrent()) return;
      if (!frame) continue;
      frames.push(frame);
      pixelCount += 2 * frame.before.width * frame.before.height;
      time = frame.next_time;
      loop.end = time ?? this.#clip.end_time;
      showFrame(frame);
    }
    this.#callbacks.onStatus("");
    const startMilliseconds = await new Promise(requestAnimationFrame);
    for (let now = startMilliseconds; isCurrent(); now = await new Promise(requestAnimationFrame)) {
      const loopTime = frames[0].time + (now - startMilliseconds) / 1000 % (loop.end - frames[0].time);
      const frame = frames.findLast(candidate => candidate.time <= loopTime) ?? frames[0];
      if (frame !== this.#viewer.frame) showFrame(frame);
    }
  }
}
