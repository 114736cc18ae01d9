"""`redraft run` on a model that answers at once: a file, the same file again, and one ten times as long."""

import argparse
import sys

from benchmarks.calls import Trial, redraft
from benchmarks.peers.rows import MODEL
from benchmarks.rig import Rig
from benchmarks.tables import row, spread


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venvs", default=".venv", help="redraft is in VENVS-redraft")
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--runs", type=int, default=3, help="of the shorter file")
    options = parser.parse_args()
    first, again, longer = [], [], []
    with Rig() as rig:
        rig.stand_in_model(name=MODEL)
        tool = redraft(options, rig)
        Trial(rig, tool, 10).run()
        for number in range(options.runs):
            trial = Trial(rig, tool, options.rows)
            first.append(trial.run())
            again.append(trial.run())
            assert trial.counts()["calls"] == options.rows
            if number == options.runs // 2:
                longer.append(Trial(rig, tool, 10 * options.rows).run())
            print(first[-1], again[-1], longer, file=sys.stderr)
    row("", "Wall time", "CPU", "Memory")
    row(*["---"] * 4)
    for name, runs in {"First run": first, "Again": again, "Ten times the rows": longer}.items():
        walls, cpus = [each.wall for each in runs], [each.cpu for each in runs]
        sizes = [each.megabytes for each in runs]
        row(name, spread(walls, " s"), spread(cpus, " s"), spread(sizes, " MB", digits=0))


if __name__ == "__main__":
    main()
