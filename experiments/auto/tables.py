"""The study's outcomes as results.md."""

from statistics import geometric_mean, mean

import numpy as np


def final(outcome, figure):
    return outcome.curves[figure][:, -1].mean()


def rounds_to(outcome, accuracy):
    """The first evaluated round in which the mean over seeds reaches it, or None."""
    reached = np.flatnonzero(outcome.curves["accuracy"].mean(0) >= accuracy - 1e-12)
    return int(outcome.rounds[reached[0]]) if len(reached) else None


def above_best(outcome):
    """How far the last test loss is above the run's lowest, in the worst seed."""
    losses = outcome.curves["loss"]
    return (losses[:, -1] / losses.min(1)).max() - 1


def last_fifth(outcome):
    """The points of accuracy gained in the last fifth of the run: near zero once it has levelled off."""
    curve = outcome.curves["accuracy"].mean(0)
    return 100 * (curve[-1] - np.interp(0.8 * outcome.rounds[-1], outcome.rounds, curve))


def best_of(baselines):
    return max(baselines, key=lambda outcome: final(outcome, "accuracy"))


def report(measured):
    """`measured` has, for each task: the task, its baselines' outcomes, their grids, and `auto`'s outcome."""
    parts = [
        "# `auto` against tuned baselines",
        "Written by `study.py`; the protocol is in [docs/auto.md](../../docs/auto.md#the-study).",
        *_from_scratch([each for each in measured if each[0].kind == "neural"]),
        _fine_tuning([each for each in measured if each[0].kind == "pretrained"]),
        _small_tables([each for each in measured if each[0].kind == "table"]),
    ]
    for task, baselines, grids, auto in measured:
        columns = ["Method", "Rates", "Accuracy", "Loss", "Calibration error", "Loss above its lowest"]
        parts += [
            f"## {task.name}",
            f"{task.settings['rounds']} rounds, {len(task.seeds)} seed(s).",
            _table([*columns, "Points gained in the last fifth"], map(_details, [*baselines, auto])),
            f"Validation {'loss' if task.kind == 'pretrained' else 'accuracy'} of every setting tried:",
            "\n".join(_tried(task, method, scores) for method, scores in grids.items()),
        ]
    return "\n\n".join(parts) + "\n"


def _from_scratch(measured):
    rows, shares = [], {}
    for task, baselines, _, auto in measured:
        best = best_of(baselines)
        theirs, ours = (rounds_to(each, final(best, "accuracy")) for each in (best, auto))
        shares[task] = ours and ours / theirs
        rounds = f"{theirs}, {ours or 'never'}"
        rows.append([_title(task), best.method, *_pairs(best, auto), rounds, f"{above_best(auto):.0%}"])
    columns = ["Task", "Best baseline", "Accuracy", "Loss", "Calibration error", "Rounds to its accuracy"]
    held_out = {task: share for task, share in shares.items() if task.held_out}
    return [
        "Where a cell has two figures, the first is the baseline's and the second `auto`'s.",
        _table([*columns, "`auto`'s loss above its lowest"], rows),
        f"`auto`'s share of the rounds, in the geometric mean: {_mean_share(shares)}; "
        f"over the held-out tasks {_mean_share(held_out)}.",
    ]


def _fine_tuning(measured):
    rows = [
        [_title(task), f"{auto.curves['loss'][:, 0].mean():.3f}", *_pairs(adamw, auto)]
        for task, (adamw,), _, auto in measured
    ]
    return _table(["Task", "Loss before", "Accuracy", "Loss", "Calibration error"], rows)


def _small_tables(measured):
    rows = []
    for task, baselines, _, auto in measured:
        best, pooled = best_of(baselines), mean(map(task.pooled_log_loss, task.seeds))
        rows.append([_title(task), best.method, *_pairs(best, auto), f"{pooled:.3f}"])
    return _table(
        ["Task", "Best baseline", "Accuracy", "Loss", "Calibration error", "scikit-learn's loss"], rows
    )


def _title(task):
    return f"{task.name} (held out)" if task.held_out else task.name


def _pairs(*outcomes):
    return [
        ", ".join(f"{scale * final(outcome, figure):.{digits}f}" for outcome in outcomes)
        for figure, scale, digits in [("accuracy", 100, 1), ("loss", 1, 3), ("calibration_error", 1, 3)]
    ]


def _details(outcome):
    accuracy, *others = _pairs(outcome)
    if len(finals := 100 * outcome.curves["accuracy"][:, -1]) > 1:
        accuracy += f" ± {finals.std(ddof=1):.1f}"
    rest = [f"{above_best(outcome):.0%}", f"{last_fifth(outcome):.1f}"]
    return [outcome.method, _rates(outcome.rates), accuracy, *others, *rest]


def _mean_share(shares):
    missed = [task.name for task, share in shares.items() if share is None]
    text = f"{geometric_mean(filter(None, shares.values())):.2f}"
    return f"{text} without {', '.join(missed)} (never reached)" if missed else text


def _rates(rates):
    return ", ".join(f"{rate:g}" for rate in rates) or "none set"


def _tried(task, method, scores):
    def shown(score):
        if not np.isfinite(score).all():
            return "diverged"
        return f"{-score[0]:.3f}" if task.kind == "pretrained" else f"{100 * score[0]:.1f}"

    return f"- {method}: " + "; ".join(f"({_rates(r)}) {shown(score)}" for r, score in sorted(scores.items()))


def _table(columns, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [columns, ["---"] * len(columns), *rows])
