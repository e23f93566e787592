// Keeps the end of the transcript in view until the user scrolls up. Only scrolling changes that, so
// a banner, a growing input box or a phone's keyboard does not.

import { byId } from "./dom.js";

const NEAR_END_PIXELS = 48;
const AT_END_PIXELS = 2; // Scroll positions are fractional.
const transcript = byId("transcript");

let following = true;
let lastTop = 0;
let lastHeight = 0;

export function follow() {
  following = true;
  transcript.scrollTop = transcript.scrollHeight;
  remember();
}

function remember() {
  [lastTop, lastHeight] = [transcript.scrollTop, transcript.clientHeight];
}

const distanceToEnd = () => transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight;

function noticeScroll() {
  const grown = Math.max(transcript.clientHeight - lastHeight, 0); // That alone moves the top up.
  if (transcript.scrollTop < lastTop - grown) following = distanceToEnd() < AT_END_PIXELS;
  if (transcript.scrollTop > lastTop) following ||= distanceToEnd() < NEAR_END_PIXELS;
  remember();
}

transcript.onscroll = noticeScroll;
transcript.onclick = ({ target }) => {
  if (target.matches("details:not([open]) > summary")) following = false; // What it opens must stay in view.
};

const sizes = new ResizeObserver(() => (following || distanceToEnd() < AT_END_PIXELS) && follow());
sizes.observe(transcript);
sizes.observe(byId("turns"));
