const drop = /** @type {HTMLElement} */ (document.getElementById("drop"));
const input = /** @type {HTMLInputElement} */ (document.getElementById("file"));
const progress = /** @type {HTMLProgressElement} */ (document.getElementById("progress"));
const status = /** @type {HTMLElement} */ (document.getElementById("status"));

const maxTries = 8;
const retryDelay = 3000;

/** @typedef {{status: number, message: string}} Answer A status of 0 means that none came. */

/** @param {string} text @param {boolean} [failed] */
function say(text, failed = false) {
  status.textContent = text;
  status.classList.toggle("failed", failed);
}

/** @returns {Promise<{status: number, received: number, complete: boolean}>} */
async function askState() {
  const response = await fetch(location.href, { method: "HEAD" }).catch(() => undefined);
  return {
    status: response?.status ?? 0,
    received: Number(response?.headers.get("Upload-Offset") ?? 0),
    complete: response?.headers.get("Upload-Complete") === "?1",
  };
}

/** Sends the file from offset on. Only XMLHttpRequest reports a body's progress in every browser.
 * @param {File} file @param {number} offset @returns {Promise<Answer>} */
function put(file, offset) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open("PUT", location.href);
    request.responseType = "json";
    if (offset > 0) request.setRequestHeader("Content-Range", `bytes ${offset}-${file.size - 1}/${file.size}`);
    request.upload.onprogress = (event) => {
      progress.value = offset + event.loaded;
    };
    request.onloadend = () => resolve({
      status: request.status,
      message: request.response?.error?.message ?? "The file could not be sent. Check the connection.",
    });
    request.send(file.slice(offset));
  });
}

/** Resumes only bytes that it has sent itself, since earlier ones may be another file's.
 * @param {File} file @returns {Promise<Answer>} */
async function send(file) {
  const before = await askState();
  let answer = await put(file, 0);
  let offset = 0;
  let ours = before.status === 200 && before.received === 0;
  for (let tries = 1; tries < maxTries && [0, 429, 502, 503, 504].includes(answer.status); tries++) {
    say(`${answer.message} Trying again.`);
    await new Promise((resolve) => setTimeout(resolve, retryDelay));
    const state = await askState();
    if (state.status !== 200 && state.status !== 410) continue;
    if (state.complete && state.received === file.size) return { status: 201, message: "" };
    ours ||= state.received === 0 || (before.status === 200 && state.received !== before.received);
    if (ours && state.received > offset) tries = 0;
    offset = ours && state.received < file.size ? state.received : 0;
    say(`Sending ${file.name}`);
    answer = await put(file, offset);
  }
  return answer;
}

/** @param {FileList | null | undefined} files */
async function upload(files) {
  if (drop.hidden || !files?.length) return;
  if (files.length > 1) return say("This link takes one file only.", true);
  const file = files[0];
  drop.hidden = true;
  progress.hidden = false;
  progress.max = Math.max(file.size, 1);
  progress.value = 0;
  say(`Sending ${file.name}`);
  const answer = await send(file);
  if (answer.status === 201) {
    progress.value = progress.max;
    return say(`Done: ${file.name} has been verified and saved.`);
  }
  progress.hidden = true;
  drop.hidden = answer.status === 410;
  input.value = "";
  say(answer.message, true);
}

input.addEventListener("change", () => upload(input.files));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  drop.classList.add("over");
});
document.addEventListener("dragleave", () => drop.classList.remove("over"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  drop.classList.remove("over");
  upload(event.dataTransfer?.files);
});

const state = await askState();
if (progress.hidden && (state.complete || state.status === 410)) {
  drop.hidden = true;
  say(state.complete ? "This link has taken its file." : "This link has been used, or has expired.", !state.complete);
}
