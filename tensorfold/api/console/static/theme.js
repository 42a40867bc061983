// Not a module, so that it runs before the first paint.
try {
  document.documentElement.dataset.theme = localStorage.getItem("tensorfold.theme") ?? "";
} catch {
  // Storage is blocked, so the system's theme stands.
}
