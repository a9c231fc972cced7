// Keeps a polling page honest: says when the server is gone, and leaves the reader's folds alone.
"use strict";

document.body.addEventListener("htmx:afterRequest", (event) => {
  const stale = !event.detail.successful;
  document.getElementById("offline").hidden = !stale;
  document.body.classList.toggle("stale", stale);
});

Idiomorph.defaults.callbacks.beforeAttributeUpdated = (name, node) =>
  !(name === "open" && node.tagName === "DETAILS");
