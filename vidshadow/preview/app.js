// Connects the controls to the server's state.

import {Player, callServer} from "./player.js";
import {Viewer, createElement, getChoice, getElement, isShownAt} from "./viewer.js";

const POLL_MILLISECONDS = 300;
const MESSAGE_MILLISECONDS = 8000;
const TRACK_ROW_COUNT = 4;

let state = await callServer("state");
let commandQueue = Promise.resolve();
let messageTimer, pollTimer, hoverEvent;
let requestedMaxSide, renderedClicks;
const {clip} = state;
const form = getElement("settings");
const viewer = new Viewer(clip, {onClick: addClick, onResize: reloadIfResized});
const player = new Player(clip, viewer, {
  onChange: renderPlayhead,
  onStatus: text => getElement("frame-status").textContent = text,
  onError: showError,
});

function formatTime(seconds) {
  const text = new Date(Math.round(Math.max(seconds, 0) * 1000)).toISOString();
  return text.slice(clip.end_time < 3600 ? 14 : 11, -1);
}

const formatPercent = seconds => `${100 * seconds / (clip.end_time - clip.start_time || 1)}%`;
const getRangeStyle = (start, end) => ({left: formatPercent(start - clip.start_time), width: formatPercent(end - start)});

function showError(error) {
  clearTimeout(messageTimer);
  Object.assign(getElement("message"), {textContent: error.message, hidden: false});
  messageTimer = setTimeout(() => getElement("message").hidden = true, MESSAGE_MILLISECONDS);
}

// Requests are sent one at a time, so that the server applies them, and the page shows their states, in order.
function sendCommand(path, body) {
  if (body) getElement("message").hidden = true;
  return commandQueue = commandQueue.then(() => callServer(path, body)).then(applyState, error => {
    showError(error);
    renderControls();
  });
}

function applyState(newState) {
  const hasPictureChanged = newState.revision !== state.revision;
  if (newState.tracking_error && !state.tracking_error) showError(new Error(newState.tracking_error));
  // A loop is reloaded once tracking ends, not after each tracked block.
  const defersReload = player.loop && state.is_tracking && newState.is_tracking;
  const hasTrackingEnded = state.is_tracking && !newState.is_tracking;
  state = newState;
  renderClicks();
  renderJob();
  if (hasPictureChanged && !defersReload || hasTrackingEnded) player.reloadFrames();
  clearTimeout(pollTimer);
  if (state.is_tracking || state.render?.status === "running") {
    pollTimer = setTimeout(() => sendCommand("state"), POLL_MILLISECONDS);
  }
}

function renderPlayhead() {
  getElement("scrubber").value = player.time;
  if (document.activeElement !== getElement("time")) getElement("time").value = formatTime(player.time);
  getElement("play").ariaPressed = Boolean(player.loop);
  Object.assign(getElement("loop-range").style, getRangeStyle(player.loop?.start ?? 0, player.loop?.end ?? 0));
  if (!player.loop) sessionStorage.setItem(location.pathname, player.time);
}

function renderControls() {
  for (const input of form.elements) {
    if (input.name) input[input.type === "checkbox" ? "checked" : "value"] = state.settings[input.name] ?? "";
  }
  getElement("strength-value").value = `${Math.round(100 * state.settings.strength)}%`;
  getElement("output").value = state.output;
  getElement("overwrite").checked = state.overwrite;
  setChoice("unselected", state.unselected);
}

function renderClicks() {
  viewer.clicks = state.clicks;
  setChoice("unselected", state.unselected);
  getElement("undo").disabled = !state.can_undo;
  getElement("redo").disabled = !state.can_redo;
  getElement("edits-status").title = state.edits_path;
  getElement("edits-status").textContent = state.clicks.length
    ? `Saved to ${state.edits_path.split(/[\\/]/).at(-1)}`
    : "Click a shadow in the picture. The choice follows it through the shot; click again wherever it goes wrong.";
  // Rebuilding unchanged rows would drop a press that is in progress on one of their buttons.
  const clicksJson = JSON.stringify(state.clicks);
  if (clicksJson !== renderedClicks) getElement("clicks").replaceChildren(...state.clicks.map(createClickRow));
  renderedClicks = clicksJson;
  getElement("tracks").replaceChildren(...state.clicks.flatMap((click, index) => {
    const track = state.tracks[index], top = `${4 + 6 * (index % TRACK_ROW_COUNT)}px`;
    const end = track ? Math.min(track.end_time + 1 / clip.frame_rate, clip.end_time) : click.time;
    const isPending = state.is_tracking && !track?.is_complete;
    getElement("clicks").children[index].querySelector("span").textContent =
      isPending ? "tracking…" : !track ? "replaced" : clip.is_photo ? "" : `${(end - track.start_time).toFixed(1)} s`;
    return [
      createElement("i", click.action, {top, ...getRangeStyle(track?.start_time ?? click.time, end)}),
      createElement("b", click.action, {top, left: formatPercent(click.time - clip.start_time)}),
    ];
  }));
}

function createClickRow(click) {
  const row = getElement("click-row").content.firstElementChild.cloneNode(true);
  const label = click.action === "keep" ? "Keep" : "Remove";
  row.className = click.action;
  row.querySelector(".seek").textContent = clip.is_photo ? label : `${label} at ${formatTime(click.time)}`;
  row.querySelector(".seek").onclick = () => player.seekTo(click.time);
  row.querySelector(".delete").onclick = () => sendCommand("clicks/delete", click);
  return row;
}

function renderJob() {
  const job = state.render, isRunning = job?.status === "running", progress = getElement("render-progress");
  getElement("command").textContent = state.command;
  getElement("render").textContent = isRunning ? "Cancel render" : "Render";
  progress.hidden = !isRunning;
  if (job?.fraction) progress.value = job.fraction;
  else progress.removeAttribute("value");
  let text = job?.message ?? "";
  if (isRunning) {
    text = job.fraction === null && state.clicks.length ? "Tracking clicks…" : `${job.frame_count} frames`;
    const seconds = job.remaining_seconds;
    if (seconds) text += `, ${seconds < 90 ? `${Math.ceil(seconds)} s` : `${Math.round(seconds / 60)} min`} left`;
  }
  getElement("render-status").textContent = text;
  getElement("render-status").dataset.status = job?.status ?? "";
}

function setChoice(name, value) {
  document.querySelector(`[name=${name}][value=${value}]`).checked = true;
}

function addClick(position) {
  const frame = viewer.frame;
  if (!frame) return;
  // The click belongs to the frame on screen, so playback or seeking stops there.
  if (player.loop || !isShownAt(frame, player.time)) player.seekTo(frame.time);
  sendCommand("clicks/add", {time: Math.max(frame.time, 0), ...position, action: getChoice("tool")});
}

function reloadIfResized() {
  if (viewer.getMaxSide() === requestedMaxSide) return;
  requestedMaxSide = viewer.getMaxSide();
  player.reloadFrames();
}

let showsMatte = false;
function applyView() {
  viewer.drawFrame();
  if (showsMatte !== (showsMatte = getChoice("view") === "matte")) player.reloadFrames();
}

function applyZoom(pointerEvent) {
  viewer.applyZoom(pointerEvent);
  reloadIfResized();
}

function sendSetting(input) {
  const isNumber = ["range", "number"].includes(input.type);
  const value = input.type === "checkbox" ? input.checked : isNumber ? input.valueAsNumber : input.value.trim() || null;
  return sendCommand("settings", {[input.name]: value});
}

function sendOutput() {
  sendCommand("output", {output: getElement("output").value, overwrite: getElement("overwrite").checked});
}

function handleKey(event) {
  const {target} = event, key = event.key.toLowerCase();
  if (target.matches("input:not([type]), input[type=number]") || event.altKey) return;
  if (target.matches("select, summary, #settings input") && !/^\w$/.test(key)) return;
  if (key === " " && target.matches("button, input[type=checkbox]")) return;
  const stepBy = direction => event.shiftKey ? player.seekTo(player.time + direction) : player.stepFrame(direction);
  const selectView = view => () => { setChoice("view", view); applyView(); };
  const actions = event.ctrlKey || event.metaKey ? {
    z: () => sendCommand(event.shiftKey ? "redo" : "undo", {}),
    y: () => sendCommand("redo", {}),
  } : {
    " ": () => player.toggleLoop(),
    arrowleft: () => stepBy(-1),
    arrowright: () => stepBy(1),
    home: () => player.seekTo(0),
    end: () => player.seekTo(clip.end_time),
    k: () => setChoice("tool", "keep"),
    r: () => setChoice("tool", "remove"),
    o: () => getElement("shows-outlines").click(),
    z: () => { setChoice("zoom", getChoice("zoom") === "fit" ? "full" : "fit"); applyZoom(hoverEvent); },
    1: selectView("before"), 2: selectView("wipe"), 3: selectView("after"), 4: selectView("matte"),
  };
  if (!actions[key]) return;
  event.preventDefault();
  actions[key]();
}

document.title = `${clip.name} – vidshadow`;
getElement("clip-name").textContent = clip.name;
getElement("clip-details").textContent =
  `${clip.width}×${clip.height}${clip.is_photo ? "" : `, ${Number(clip.frame_rate.toFixed(3))} fps`}`;
getElement("end-time").textContent = formatTime(clip.end_time);
getElement("transport").hidden = clip.is_photo;
Object.assign(getElement("scrubber"), {min: clip.start_time, max: clip.end_time});

getElement("scrubber").oninput = event => player.seekTo(event.target.valueAsNumber);
getElement("time").onchange = ({target}) => {
  const seconds = target.value.split(":").reduce((total, part) => 60 * total + Number(part), 0);
  target.blur();
  player.seekTo(Number.isFinite(seconds) ? seconds : player.time);
};
getElement("step-back").onclick = () => player.stepFrame(-1);
getElement("step-forward").onclick = () => player.stepFrame(1);
getElement("play").onclick = () => player.toggleLoop();
getElement("view").onchange = applyView;
getElement("zoom").onchange = () => applyZoom();
getElement("shows-outlines").onchange = () => viewer.drawFrame();
getElement("picture").addEventListener("pointermove", event => hoverEvent = event);
getElement("picture").addEventListener("pointerleave", () => hoverEvent = undefined);
getElement("unselected").onchange = event => sendCommand("unselected", {action: event.target.value});
getElement("undo").onclick = () => sendCommand("undo", {});
getElement("redo").onclick = () => sendCommand("redo", {});
getElement("output").onchange = getElement("overwrite").onchange = sendOutput;
getElement("render").onclick = () => sendCommand(state.render?.status === "running" ? "render/cancel" : "render/start", {});
getElement("copy-command").onclick = async ({target}) => {
  await navigator.clipboard.writeText(state.command).catch(showError);
  target.textContent = "Copied";
  setTimeout(() => target.textContent = "Copy", 1500);
};
form.onsubmit = event => event.preventDefault();
form.onchange = event => sendSetting(event.target);
let isSendingStrength = false;
form.elements.strength.oninput = async ({target}) => {
  getElement("strength-value").value = `${Math.round(100 * target.value)}%`;
  if (isSendingStrength) return;
  isSendingStrength = true;
  await sendSetting(target);
  isSendingStrength = false;
};
document.onkeydown = handleKey;
// After a mouse press on a control, the space and arrow keys go back to the transport.
document.onclick = ({detail}) => {
  if (detail && document.activeElement.matches("button, summary, [type=checkbox], [type=radio], [type=range]")) {
    document.activeElement.blur();
  }
};

requestedMaxSide = viewer.getMaxSide();
renderControls();
applyState(state);
player.seekTo(Number(sessionStorage.getItem(location.pathname)));
