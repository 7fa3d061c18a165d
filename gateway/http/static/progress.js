// The Generate and Cancel buttons' states, and how far this tab's request has come.
import { $, showText, title } from "./dom.js";
import { findJob } from "./jobs.js";
import { currentRun, isRunning } from "./run.js";

// A stage that is not listed here is shown by its own name.
const STAGE_LABELS = {
  loading: "Loading the model",
  encode: "Reading the prompt",
  denoise: "Denoising",
  paused: "Paused while other work runs",
  decode: "Decoding",
  storage: "Waiting for room on the disk; delete some results",
  upload: "Writing the result to storage",
};

export function showProgress() {
  const run = currentRun();
  $("generate").disabled = isRunning();
  $("cancel").disabled = !isRunning() || run.wantsCancel;
  $("bar").hidden = !isRunning();
  if (!run) return;

  // Several outputs may be under way. Only the first unfinished one is described.
  const job = findJob(run.id);
  const progress = job && run.progress.get(Math.min(job.outputs.length, job.request.count - 1));
  const parts = describeRun(run, progress);
  if (job?.request.count > 1 && run.outcome !== "completed") {
    parts.unshift(`${job.outputs.length} of ${job.request.count} done`);
  }
  showText($("progress"), parts.join(" · "));
  showBar(job, progress);
}

function describeRun(run, progress) {
  if (run.outcome === "cancelled") return ["Cancelled"];
  if (run.outcome) return [];
  if (run.wantsCancel) return ["Cancelling"];
  if (!run.id) return ["Sending"];
  if (!run.isWatched || document.body.classList.contains("stale")) return ["Reconnecting"];
  if (!progress) return ["Working"];

  const parts = [STAGE_LABELS[progress.stage] ?? title(progress.stage)];
  if (progress.queue_position) parts.push(`position ${progress.queue_position}`);
  if (progress.steps) parts.push(`step ${progress.step} of ${progress.steps}`);
  if (progress.seconds_left >= 1) parts.push(`about ${duration(progress.seconds_left)} left`);
  return parts;
}

function showBar(job, progress) {
  let done = job?.outputs.length ?? 0;
  if (progress?.stage === "decode") {
    done += 1;
  } else if (progress?.steps) {
    done += progress.step / progress.steps;
  }
  if (done) {
    $("bar").value = done / job.request.count;
  } else {
    $("bar").removeAttribute("value");
  }
}

function duration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return `${Math.round(seconds / 60)} min`;
}
