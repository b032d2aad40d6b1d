// What the page takes from Airflow, which shows it in a frame of its own origin: address, theme and time zone.

const airflow = window.frameElement ? window.parent : window;
const framed = airflow !== window;

/** The query in the browser's address bar. It alone says what the page shows. */
export const address = () => new URLSearchParams(airflow.location.search);

function open(url) {
  airflow.history.pushState(null, "", url);
  airflow.dispatchEvent(new airflow.PopStateEvent("popstate")); // Airflow's router listens for this.
}

/** Change some parameters of the address. An empty value removes one. */
export function setAddress(changes) {
  const query = address();
  for (const [key, value] of Object.entries(changes)) value ? query.set(key, value) : query.delete(key);
  // Airflow 3.4 appends the frame's path to the page's, and would load the frame again if that part stayed.
  open(airflow.location.pathname.replace(/(\/plugin\/[^/]+).*/, "$1") + (query.size ? `?${query}` : ""));
}

/** The zone that the user has chosen in Airflow. Like Airflow, it is the browser's until then. */
export function timeZone() {
  try {
    const chosen = JSON.parse(localStorage.getItem("timezone")) ?? undefined;
    return new Intl.DateTimeFormat("en", { timeZone: chosen }).resolvedOptions().timeZone;
  } catch {
    return "UTC";
  }
}

function followTheme() {
  const dark = framed
    ? airflow.document.documentElement.classList.contains("dark")
    : matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.classList.toggle("dark", dark);
}

/** Call `onAddress` now and whenever the address changes, and `onZone` when the time zone does. */
export function follow(onAddress, onZone) {
  let search = null;
  // Airflow's router announces no change of the address, so it is polled.
  function look() {
    followTheme();
    if (search === airflow.location.search) return;
    search = airflow.location.search;
    // Airflow 3.4 copies the frame's address to its own once the frame has loaded.
    if (framed) history.replaceState(null, "", location.pathname + search);
    onAddress();
  }
  look();
  setInterval(look, 150);
  addEventListener("storage", (event) => event.key === "timezone" && onZone());
}

if (framed) {
  // A frame in the same colour scheme as its parent is transparent, so Airflow's own background shows.
  document.documentElement.style.background = "none";
  // A link would open inside the frame, so hand it to Airflow.
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    open(link.href);
  });
}
