"""Prints sessinit beside the usual tools: alternating, each run in a fresh process, medians, values checked."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import WORKLOADS, Session

HERE = Path(__file__).parent


def in_fresh_process(script: str, *arguments: str, env: dict[str, str] | None = None) -> dict[str, float]:
    command = [sys.executable, str(HERE / script), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})})
    if result.returncode:
        raise SystemExit(result.stderr[-3000:])
    return json.loads(result.stdout.splitlines()[-1])


def medians(results: list[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(result[key] for result in results) for key in results[0]}


def compare(name: str, runs: int) -> dict[str, dict[str, float]]:
    env = {"TF_USE_LEGACY_KERAS": "1"} if WORKLOADS[name].model is Session else {}  # tensorpack needs it
    samples: dict[str, list[dict[str, float]]] = {"ours": [], "peer": [], "floor": []}
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process("measure.py", name, "write", folder, env=env)
        os.sync()
        for _ in range(runs):
            for side, results in samples.items():
                results.append(in_fresh_process("measure.py", name, side, folder, env=env))
    return {
        side: {**medians(results), "fastest": min(result["seconds"] for result in results)}
        for side, results in samples.items()
    }


def chart(rows: dict[str, dict], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(1, 2, figsize=(10, 5), sharey=True, layout="constrained")
    for panel, key, label in zip(axes, ("seconds", "extra_mib"), ("seconds", "extra peak memory, MiB"), strict=True):
        for side, shift, colour, legend in (
            ("ours", -0.2, "#1565c0", "sessinit"),
            ("peer", 0.2, "#b0b0b0", "the usual tool"),
        ):
            bars = panel.barh(
                [i + shift for i in range(len(rows))],
                [row[side][key] for row in rows.values()],
                0.4,
                color=colour,
                label=legend,
            )
            panel.bar_label(bars, fmt="%.2f" if key == "seconds" else "%.0f", padding=2, fontsize=8)
        panel.set_xlabel(label)
        panel.spines[["top", "right"]].set_visible(False)
    axes[0].set_yticks(range(len(rows)), [WORKLOADS[name].title.replace("`", "") for name in rows])
    axes[0].invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"some of: {', '.join(WORKLOADS)}")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--chart", help="also draw the table to this file (needs matplotlib)")
    arguments = parser.parse_args()
    print(
        "| Work | Beside | sessinit, s | Other, s | Speed-up | Of the fastest | Extra MiB | Other, MiB "
        "| Floor, s | Over floor |"
    )
    print("|---|---|" + "--:|" * 8)
    rows = {}
    for name in arguments.workloads or WORKLOADS:
        work = WORKLOADS[name]
        ours, peer, floor = rows.setdefault(name, compare(name, arguments.runs)).values()
        ratio = peer["seconds"] / ours["seconds"]
        print(
            f"| {work.title} | {work.beside} | {ours['seconds']:.2f} | {peer['seconds']:.2f} | {ratio:.1f}x "
            f"| {peer['fastest'] / ours['fastest']:.1f}x "
            f"| {ours['extra_mib']:,.0f} | {peer['extra_mib']:,.0f} | {floor['seconds']:.3f} "
            f"| {ours['seconds'] / floor['seconds']:.1f}x |",
            flush=True,
        )
    if arguments.chart:
        chart(rows, arguments.chart)


if __name__ == "__main__":
    main()
