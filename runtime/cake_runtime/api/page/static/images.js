// The images of a question: reading them from files, and showing them. Each is a data URL.

import { byId, element } from "./dom.js";

const MAX_SIDE = 1536; // Chats share a few megabytes of the browser's storage.
const QUALITY = 0.85;
const shown = new WeakMap();

/** Takes any format that the browser can show, and leaves the photo's metadata behind. */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const context = element("canvas", { width, height }).getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return context.canvas.toDataURL("image/jpeg", QUALITY);
}

export const areImages = (value) =>
  Array.isArray(value) && value.every((url) => typeof url === "string" && url.startsWith("data:image/"));

/** With `remove`, each image gets a button that calls it with the image's index. */
export function drawImages(parent, images, remove) {
  parent.hidden = !images?.length;
  if (shown.get(parent) === images) return;
  shown.set(parent, images);
  const items = (images ?? []).map((src, index) => {
    const name = `image ${index + 1}`;
    const button = remove && element("button", { type: "button", ariaLabel: `Remove ${name}`, onclick: () => remove(index) }, "×");
    return element("li", {}, element("img", { src, alt: `Attached ${name}` }), button);
  });
  parent.replaceChildren(...items);
}

/** Calls `take` with the files that are chosen, pasted or dropped, while the Attach button shows. */
export function onFiles(take) {
  const [attach, chooser] = [byId("attach"), byId("chooser")];
  attach.onclick = () => chooser.click();
  chooser.onchange = () => {
    take([...chooser.files]);
    chooser.value = ""; // The same file may be chosen again.
  };
  const receive = (event, data) => {
    // A spreadsheet copies its cells both as text and as a picture.
    if (attach.hidden || !data.files.length || (event.type === "paste" && data.getData("text/html") && data.getData("text/plain"))) return;
    event.preventDefault();
    take([...data.files]);
  };
  byId("message").onpaste = (event) => receive(event, event.clipboardData);
  document.ondrop = (event) => receive(event, event.dataTransfer);
  document.ondragover = (event) => {
    if (!attach.hidden && event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
}
