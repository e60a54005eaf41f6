// Starts the charts, and wires the buttons outside them.

const figures = JSON.parse(document.querySelector("#data").textContent);
new Timeline(document.querySelector("#timeline"), figures.timeline).start();
const blockMap = new BlockMap(document.querySelector("#map"), figures.map).start();

document.querySelectorAll(".pin").forEach((button, rank) => {
  button.addEventListener("click", () => blockMap.showPin(rank));
});

for (const button of document.querySelectorAll(".paste button")) {
  button.addEventListener("click", async () => {
    const line = button.previousElementSibling;
    getSelection().selectAllChildren(line);
    try {
      await navigator.clipboard.writeText(line.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // the browser withholds its clipboard
    }
  });
}
