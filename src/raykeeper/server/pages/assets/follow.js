// Follows a log by asking for the rows after the last one shown. All else on the pages works without script.
"use strict";

const POLL_MS = 1000;
const MOST_ROWS = 5000;
const MOST_CHARACTERS = 4e6;
const log = document.getElementById("log");
const button = document.getElementById("follow");
const note = document.getElementById("follow-note");
let lastHtml = "";
let turn = 0; // Changes with each click, so that a reply to an earlier one is dropped.

const atBottom = () => innerHeight + scrollY >= document.documentElement.scrollHeight - 60;
const toBottom = () => scrollTo(0, document.documentElement.scrollHeight);
const isFollowing = () => button.getAttribute("aria-pressed") === "true";

function append(news) {
  const pinned = atBottom();
  // A line that had no end yet is sent again, whole.
  log.querySelector(".unfinished")?.remove();
  log.insertAdjacentHTML("beforeend", news.html);
  log.dataset.next = news.next;
  for (const stale of document.querySelectorAll("#nothing-yet, #extent")) stale.remove();
  if (!pinned) return;
  const first = log.firstElementChild;
  let characters = log.textContent.length;
  while (log.childElementCount > MOST_ROWS || characters > MOST_CHARACTERS) {
    characters -= log.firstElementChild.textContent.length;
    log.firstElementChild.remove();
  }
  if (log.firstElementChild !== first) {
    const position = log.querySelector("a").search.replace("at=", "before=");
    document.getElementById("start").href = "?after=0";
    document.getElementById("earlier").href = `${position}#end`;
  }
  toBottom();
}

async function poll(mine) {
  let wait = POLL_MS;
  try {
    const reply = await fetch(log.dataset.next);
    if (!reply.ok) throw new Error(`status ${reply.status}`);
    const news = await reply.json();
    if (mine !== turn) return;
    if (news.html !== lastHtml) append(news); // Else the same unfinished line, or nothing.
    lastHtml = news.html;
    for (const size of document.querySelectorAll("#size, .tabs [aria-current] small")) size.textContent = news.size;
    document.getElementById("written").textContent = news.written;
    if (news.more) wait = 50;
    else if (news.state === "ended") return end();
    note.textContent = news.state === "silent" ? "Its collector is silent. Waiting for it…" : "Following…";
  } catch (error) {
    if (mine !== turn) return;
    note.textContent = `Could not get more (${error.message}). Trying again…`;
  }
  setTimeout(() => mine === turn && poll(mine), wait);
}

function end() {
  const badge = document.querySelector("#state .badge");
  badge.className = "badge plain";
  badge.textContent = "ended";
  document.getElementById("so-far")?.remove();
  button.hidden = true;
  setFollowing(false, "The log has ended.");
}

function setFollowing(on, why = "") {
  turn += 1;
  button.setAttribute("aria-pressed", String(on));
  note.textContent = why;
  if (on) {
    toBottom();
    poll(turn);
  }
}

button.hidden = false;
button.addEventListener("click", () => {
  if (log.dataset.next) setFollowing(!isFollowing());
  else location.assign(button.dataset.end);
});
if (log.dataset.next && new URLSearchParams(location.search).has("follow")) setFollowing(true);
