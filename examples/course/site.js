// What the course's site adds to JupyterLab: it opens on the course, and saves every change.

const path = new URLSearchParams(location.search).get("path"); // JupyterLab soon removes it
while (!window.jupyterapp) await new Promise((resolve) => setTimeout(resolve, 20));
const { commands, shell, restored } = window.jupyterapp;
await restored;

const watched = new WeakSet();

/** Save a document whenever it changes. JupyterLab by itself waits for two minutes. */
async function keepSaved(context) {
  if (watched.has(context)) return;
  watched.add(context);
  await context.ready;
  let [isSaving, hasChanged] = [false, false];
  async function save() {
    hasChanged = true;
    if (isSaving) return; // the loop below goes round once more
    isSaving = true;
    try {
      while (hasChanged && !context.isDisposed) {
        await new Promise((resolve) => setTimeout(resolve)); // let the change finish
        hasChanged = false;
        await context.save();
      }
    } finally {
      isSaving = false;
    }
  }
  context.model.contentChanged.connect(save);
  if (context.model.dirty) save();
}

const documents = () => [...shell.widgets("main")].filter((widget) => widget.context);
const watchAll = () => documents().forEach((widget) => keepSaved(widget.context));
shell.layoutModified.connect(watchAll);
shell.currentChanged.connect(watchAll);
watchAll();

// On a phone, the side bars would leave no room for the text.
if (matchMedia("(max-width: 700px)").matches) {
  shell.collapseLeft();
  if (shell.isSideTabBarVisible("right")) shell.toggleSideTabBarVisibility("right");
}
// A document that the address names goes in front of the tabs from the last visit.
if (path || !documents().length) {
  await commands.execute("docmanager:open", { path: path ?? "README.ipynb" });
}
