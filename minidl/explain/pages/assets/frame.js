// Runs in a notebook once a page's frame, `this`, has loaded. A page may ask for another height.

this.previousElementSibling.style.display = "none";
window.addEventListener("message", ({ source, data }) => {
  if (source === this.contentWindow) this.style.height = `${Number(data.height)}px`;
});
this.contentWindow.postMessage("measure", "*");
