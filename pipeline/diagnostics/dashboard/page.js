// Draws the jobs that the scheduler reports. Its strings are inserted as text, never as HTML.
"use strict";

const STAGES = ["read", "upload", "kernel", "download", "encode", "write"];
const MAP_SIDE = 440, MOST_STRETCH = 4, MILLISECONDS_BETWEEN_LOOKS = 500;
const byId = (id) => document.getElementById(id);
let chosen = null;

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function size(count) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  while (count >= 999.5 && units.length > 1) {
    count /= 1000;
    units.shift();
  }
  return `${Number(count.toPrecision(3))} ${units[0]}`;
}

function duration(seconds) {
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function colourOf(name) {
  return getComputedStyle(document.querySelector(`.legend .${name}`), "::before").backgroundColor;
}

function drawMap(job) {
  const canvas = byId("map"), [rows, columns] = job.edges;
  const [tall, wide] = job.edges.map((edges) => Math.max(edges.at(-1), 1));
  const ratio = Math.min(Math.max(tall / wide, 1 / MOST_STRETCH), MOST_STRETCH);
  const width = MAP_SIDE / Math.max(ratio * 1.3, 1), height = width * ratio;
  canvas.style.width = `${width}px`;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  const [waiting, done, running] = ["waiting", "done", "running"].map(colourOf);

  function paint(top, bottom, left, right, colour, share = 1) {
    const [x, farX] = [left, right].map((at) => Math.round((at / wide) * canvas.width));
    const [y, farY] = [top, bottom].map((at) => Math.round((at / tall) * canvas.height));
    pen.fillStyle = colour;
    pen.globalAlpha = share;
    pen.fillRect(x, y, Math.max(farX - x - 1, 2), Math.max(farY - y - 1, 2));
  }

  job.map.forEach((shares, row) => shares.forEach((share, column) => {
    const cell = [rows[row], rows[row + 1], columns[column], columns[column + 1]];
    paint(...cell, waiting);
    paint(...cell, done, share);
  }));
  for (const tile of job.running) paint(...tile, running);
  const [down, across] = job.axes;
  byId("plan").textContent = `${job.plan}. ${down ? `↓ ${down}, ` : ""}→ ${across}.`
    + (job.is_deep ? " A cell holds several tiles, and darkens as they are done." : "");
}

function drawWorkers(job, names) {
  const onGpu = job.device !== "CPU", sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
  const stages = STAGES.filter((stage) => onGpu || !stage.endsWith("load"));
  const most = Math.max(...job.workers.map((worker) => sum(Object.values(worker.seconds))), 1e-9);
  const heads = [element("th", "worker"), element("th", "tiles")];
  heads.push(...stages.map((stage) => element("th", stage, `stage ${stage}`)));
  byId("columns").replaceChildren(...heads, ...(onGpu ? [element("th", "GPU memory")] : []));
  const nameOf = (worker) => names[worker.name] ?? worker.name;
  const sorted = [...job.workers].sort((a, b) => nameOf(a).localeCompare(nameOf(b), "en", { numeric: true }));
  byId("workers").replaceChildren(...sorted.flatMap((worker) => {
    const texts = [nameOf(worker), worker.tiles];
    texts.push(...stages.map((stage) => `${worker.seconds[stage].toFixed(1)} s`));
    if (onGpu) texts.push(worker.gpu_memory?.map(size).join(" of ") ?? "");
    const figures = element("tr"), below = element("tr"), stack = element("div", "", "stack");
    figures.title = worker.name;
    figures.append(...texts.map((text) => element("td", text)));
    for (const stage of stages) {
      stack.appendChild(element("span", "", stage)).style.width = `${(100 * worker.seconds[stage]) / most}%`;
    }
    below.appendChild(Object.assign(element("td"), { colSpan: texts.length })).append(stack);
    return [figures, below];
  }));
}

function drawJobs(figures, shown) {
  byId("others").hidden = figures.jobs.length < 2;
  byId("jobs").replaceChildren(...figures.jobs.map((job) => {
    const button = element("button", `${job.title}: ${job.state}, ${Math.floor(100 * job.share)}%`);
    button.setAttribute("aria-pressed", job === shown);
    button.onpointerdown = button.onclick = () => {
      chosen = job === figures.jobs[0] ? null : job.id;
      draw(figures);
    };
    return button;
  }));
}

function draw(figures) {
  const { jobs } = figures;
  const job = jobs.find((each) => each.id === chosen) ?? jobs[0];
  byId("empty").hidden = Boolean(job);
  byId("job").hidden = !job;
  if (!job) return;
  const texts = {
    title: job.title,
    state: job.state,
    image: job.image,
    device: job.device,
    steps: job.steps.join("  "),
    sweep: job.last_sweep,
    share: `${Math.floor(100 * job.share)}%`,
    rate: `${size(job.bytes_per_second)}/s`,
    seconds: duration(job.seconds),
    left: job.state === "running" && job.seconds_left !== null ? duration(job.seconds_left) : "–",
    bottleneck: job.bottleneck,
    codecs: job.codecs ? `Chunks are ${job.codecs}.` : "",
  };
  for (const [id, text] of Object.entries(texts)) {
    if (byId(id).textContent !== text) byId(id).textContent = text; // or it could not be selected
  }
  byId("state").dataset.state = job.state;
  byId("bar").value = job.share;
  drawMap(job);
  drawWorkers(job, figures.names);
  drawJobs(figures, job);
}

async function look() {
  const figures = await fetch("pipeline/figures.json").then((reply) => reply.json()).catch(() => null);
  setTimeout(look, MILLISECONDS_BETWEEN_LOOKS);
  byId("offline").hidden = Boolean(figures);
  if (figures) draw(figures);
}

look();
