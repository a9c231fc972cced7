// Collects pasted text and dropped files, sends them, and opens the job that they become.
"use strict";

{
  const byId = (id) => document.getElementById(id);
  const { maxFiles, maxBytes } = byId("upload").dataset;
  const { root } = document.body.dataset;
  const files = new Map(); // By path, which tells the ranks' folders apart.

  const complain = (text) => Object.assign(byId("problem"), { textContent: text, hidden: !text });

  const showChosen = () => {
    const names = [...files.keys()];
    const more = names.length > 3 ? ` and ${names.length - 3} more` : "";
    byId("chosen").firstElementChild.textContent = names.slice(0, 3).join(", ") + more;
    byId("chosen").hidden = !files.size;
    complain("");
  };

  const add = (path, file) => {
    let name = path;
    for (let copy = 2; files.has(name); copy++) name = `${copy}/${path}`;
    files.set(name, file);
    showChosen();
  };

  const addEntry = async (entry) => {
    if (entry.isFile) return add(entry.fullPath.slice(1), await new Promise(entry.file.bind(entry)));
    const reader = entry.createReader();
    let batch;
    while ((batch = await new Promise(reader.readEntries.bind(reader))).length) {
      for (const child of batch) await addEntry(child);
    }
  };

  const send = async () => {
    const parts = new Map(files);
    const pasted = byId("pasted").value;
    if (pasted.trim()) parts.set("pasted log", new Blob([pasted]));
    const bytes = [...parts.values()].reduce((sum, part) => sum + part.size, 0);
    if (!parts.size) throw new Error("Paste a log or add a file first.");
    if (parts.size > maxFiles || bytes > maxBytes) throw new Error("That is too much to send as it is. Pack it into a zip or a tar.gz.");
    const body = new FormData();
    for (const [name, part] of parts) body.append("files", part, name);
    const query = new URLSearchParams({ name: byId("name").value });
    const reply = await fetch(`${root}api/v1/uploads?${query}`, { method: "POST", body });
    const answer = await reply.json().catch(() => ({ error: `the server answered ${reply.status}` }));
    if (answer.error) throw new Error(`Not analyzed: ${answer.error}`);
    location.assign(`${root}jobs/${answer.job_id}`);
  };

  byId("upload").addEventListener("submit", async (event) => {
    event.preventDefault();
    Object.assign(byId("send"), { disabled: true, textContent: "Analyzing…" });
    await send().catch((error) => complain(error.message));
    Object.assign(byId("send"), { disabled: false, textContent: "Analyze" });
  });
  byId("choose").addEventListener("click", () => byId("picker").click());
  byId("picker").addEventListener("change", ({ target }) => {
    for (const file of target.files) add(file.name, file);
    target.value = "";
  });
  byId("clear").addEventListener("click", () => {
    files.clear();
    showChosen();
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dragging", type === "dragover");
      for (const item of type === "drop" ? event.dataTransfer.items : []) {
        const entry = item.webkitGetAsEntry();
        const file = item.getAsFile();
        if (entry) addEntry(entry).catch((error) => complain(error.message));
        else if (file) add(file.name, file);
      }
    });
  }
}
