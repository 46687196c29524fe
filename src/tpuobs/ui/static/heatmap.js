// Ranks against steps, coloured by how long the device waited for each host.
"use strict";

// A tenth of a step is already a costly straggler, so the scale never ends below a quarter.
const LEAST_FULL_SCALE = 0.25;

function heatmap({ steps, step_time, ranks }) {
  const shares = ranks.map(({ gap }) =>
    gap.map((seconds, column) => Math.min(1, seconds / (step_time[column] || 1))),
  );
  const top = shares.reduce((most, row) => Math.max(most, ...row), LEAST_FULL_SCALE);
  const rowHeight = Math.max(
    1,
    Math.min(ranks.length > 8 ? 16 : 24, Math.floor(512 / ranks.length)),
  );
  const size = {
    width: steps.length,
    height: ranks.length,
    style: { height: `${rowHeight * ranks.length}px` },
  };
  const canvas = el("canvas", size),
    ctx = canvas.getContext("2d");
  ctx.fillStyle = colour("heat");
  shares.forEach((row, y) =>
    row.forEach((share, x) => {
      ctx.globalAlpha = share / top;
      ctx.fillRect(x, y, 1, 1);
    }),
  );

  const means = shares.map((row) => row.reduce((sum, share) => sum + share) / row.length);
  const worst = means.indexOf(Math.max(...means)),
    name = (y) => `rank ${ranks[y].rank} (${ranks[y].host})`;
  const summary = `Longest wait: ${name(worst)}, ${spell.percent(means[worst])} of a step on average.`;
  const caption = el("span", summary);
  setProperty(canvas, "role", "img");
  setProperty(canvas, "aria-label", summary);
  canvas.onmouseleave = () => (caption.textContent = summary);
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const cell = (offset, length, count) =>
      Math.max(0, Math.min(count - 1, Math.floor((offset / length) * count)));
    const [x, y] = [
      cell(offsetX, canvas.clientWidth, steps.length),
      cell(offsetY, canvas.clientHeight, ranks.length),
    ];
    caption.textContent = `${name(y)}, from step ${spell.whole(steps[x])}: ${spell.seconds(ranks[y].gap[x])} of a ${spell.seconds(step_time[x])} step.`;
  };

  const every = Math.ceil(16 / rowHeight);
  const labels = ranks
    .filter((_, y) => y % every === 0)
    .map(({ rank, host }) =>
      el(
        "div",
        {
          style: {
            height: `${every * rowHeight}px`,
            lineHeight: `${every > 1 ? 12 : rowHeight}px`,
          },
        },
        `${rank} · ${host}`,
      ),
    );
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((at) =>
    el("span", spell.whole(steps[Math.round(at * (steps.length - 1))])),
  );
  return card(
    "Device waiting for its host, by rank and step",
    el(".heatmap", el(".ranks", labels), canvas, el("span", "step"), el(".ticks", ticks)),
    el(".legend", caption, el("span.scale", "0%", el("i"), `${spell.percent(top)} of a step`)),
  );
}
