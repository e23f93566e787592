// DOM helpers, which create all of the page's elements. A string child is always text, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter(Boolean));
  return node;
}

/**
 * Changes only what differs, so that selections, focus and scroll positions survive. The parent's
 * first `kept` children are left alone.
 */
export function update(parent, children, kept = 0) {
  const before = [...parent.childNodes].slice(kept);
  children.forEach((child, index) => (before[index] ? patch(before[index], child) : parent.append(child)));
  before.slice(children.length).forEach((child) => child.remove());
}

function patch(old, wanted) {
  if (old.isEqualNode(wanted)) return;
  if (old instanceof Text && wanted.data?.startsWith(old.data)) old.appendData(wanted.data.slice(old.length));
  else if (!old.cloneNode().isEqualNode(wanted.cloneNode())) old.replaceWith(wanted);
  else if (!old.ariaLive) update(old, [...wanted.childNodes]); // A live element writes its own text.
}

/** Writes a live region only if its text changes, because screen readers announce every write. */
export function setText(region, text) {
  update(region, text ? [new Text(text)] : []);
  region.hidden = !text;
}

export function preventingDefault(action) {
  return (event) => {
    event.preventDefault();
    action();
  };
}
