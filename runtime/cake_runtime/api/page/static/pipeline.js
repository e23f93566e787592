// The pipeline view, and the model's name and state.

import { byId, element, setText, update } from "./dom.js";

const COLOURS = 5;

export function drawPipeline(master) {
  const { stages, running, waiting, kvBlocks, freeKvBlocks } = master;
  const bottleneck = bottleneckAtWork(master);
  const usedBlocks = kvBlocks - freeKvBlocks;
  document.title = `${master.model} · Cake`;
  setText(byId("model"), master.model.split("/").findLast(Boolean));
  drawState(master.recovering ? "failover" : master.state, warningOf(master));
  setText(byId("bottleneck"), bottleneck && `Bottleneck: ${bottleneck.message}.`);
  setText(byId("traffic"), master.dtype && `${running} running · ${waiting} waiting`);
  update(byId("layers"), layerStrip(stages));
  update(byId("stages"), stages.map((stage, index) => stageCard(stage, index, bottleneck)));
  update(byId("totals"), [
    kvBlocks && gauge("KV cache", usedBlocks, kvBlocks, `${usedBlocks} of ${kvBlocks} blocks`),
    master.dtype && element("p", { className: "note" }, `${master.dtype} · context of ${master.context} tokens`),
  ].filter(Boolean));
}

/** The master's verdict outlasts the work that it is about, and the loads lag it by a second. */
function bottleneckAtWork({ bottleneck, running, stages }) {
  const stage = stages.find(({ name }) => name === bottleneck?.stage);
  return running && stage?.[bottleneck.part === "link" ? "linkBusy" : "busy"] ? bottleneck : null;
}

export function drawOffline() {
  drawState("offline", "The server does not answer. This is its last known status.");
}

function drawState(state, warning) {
  document.body.dataset.state = byId("state").dataset.state = state;
  setText(byId("state"), state);
  setText(byId("warning"), warning);
}

function warningOf({ recovering, state, message }) {
  if (recovering) return `Failover under way; open replies wait for it.\n${message}`;
  if (state === "asleep") return "This model is asleep. A message wakes it.";
  if (state === "waking") return `Waking: ${message}`;
  return state === "ready" ? "" : `Not ready: ${message}`;
}

const colourOf = (index) => `colour-${index % COLOURS}`;

/** A bar of the model's layers in order, coloured by stage. A stage may hold several ranges. */
function layerStrip(stages) {
  const pieces = stages.flatMap(({ layers, state }, index) =>
    layers.split(",").filter(Boolean).map((range) => {
      const [first, last = first] = range.split("-").map(Number);
      const node = element("span", { className: `${colourOf(index)} ${state}` }, range);
      node.style.flexGrow = last - first + 1;
      return { first, node };
    }));
  return pieces.sort((a, b) => a.first - b.first).map(({ node }) => node);
}

function stageCard(stage, index, bottleneck) {
  const { usedBytes, memoryBytes } = stage;
  // A stage that has connected is shown as waiting, so that the lost stage stands out.
  const state = stage.state === "connecting" && stage.device && !stage.message ? "waiting" : stage.state;
  const badge = element("span", { className: "state" }, state);
  badge.dataset.state = state;
  const load = (name, value, part) => {
    const isBottleneck = bottleneck?.stage === stage.name && bottleneck.part === part;
    const meter = share(isBottleneck ? `${name} · bottleneck` : name, value);
    meter.classList.toggle("slowest", isBottleneck);
    return meter;
  };
  return element("li", { className: colourOf(index) },
    element("div", { className: "row" }, element("strong", {}, stage.name), badge),
    element("p", { className: "note" }, stage.description || `at ${stage.host}`),
    element("div", { className: "row" },
      element("span", {}, stage.device),
      stage.layers && element("span", { className: "figure" }, `layers ${stage.layers}`)),
    usedBytes && gauge("Memory", usedBytes, memoryBytes, `${gib(usedBytes)} of ${gib(memoryBytes)} GiB`),
    state === "ready" && load("Load", stage.busy, "stage"),
    state === "ready" && load("Link out", stage.linkBusy, "link"),
    state === "loading" && share("Weights", stage.progress),
    Object.entries(stage.lostPaths).map(([path, cause]) =>
      element("p", { className: "note lost" }, `Lost fast path (${path}): ${cause}`)),
    stage.message && element("p", { className: "note" }, stage.message));
}

const gib = (bytes) => (bytes / 2 ** 30).toFixed(1);
const share = (name, value) => gauge(name, value, 1, `${Math.round(100 * value)}%`);

function gauge(name, value, max, figure) {
  return element("label", { className: "gauge row" },
    element("span", {}, name),
    element("span", { className: "figure" }, figure),
    element("progress", { max: max || 1, value }));
}
