// Runs before the first paint. The theme follows the system's until the reader picks the other.
"use strict";

{
  const system = matchMedia("(prefers-color-scheme: dark)");
  const preferred = () => (system.matches ? "dark" : "light");

  const apply = (theme) => {
    document.documentElement.dataset.theme = theme;
    document.dispatchEvent(new Event("theme"));
  };
  const stored = () => {
    try {
      return localStorage.getItem("theme");
    } catch {
      return null; // Storage can be turned off.
    }
  };

  apply(stored() ?? preferred());
  system.addEventListener("change", () => apply(stored() ?? preferred()));
  document.addEventListener("click", (event) => {
    if (event.target.id !== "theme") return;
    const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
    apply(theme);
    if (theme === preferred()) localStorage.removeItem("theme");
    else localStorage.setItem("theme", theme);
  });
}

function themeValue(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(name).trim();
}
