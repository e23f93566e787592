// Limits how much of the page's time goes to work that each streamed chunk asks for.

const REST_PER_WORK = 4;

/**
 * Returns a function that asks for `work` to run soon. The longer the work takes, the rarer it runs.
 * `start` picks the moment, once the rest is over.
 */
export function paced(work, leastRestMs, start = queueMicrotask) {
  let isDue = false;
  let restUntil = 0;
  const run = () => {
    const began = performance.now();
    isDue = false;
    work();
    const ended = performance.now();
    restUntil = ended + Math.max(leastRestMs, REST_PER_WORK * (ended - began));
  };
  return () => {
    if (!isDue) setTimeout(() => start(run), restUntil - performance.now());
    isDue = true;
  };
}
