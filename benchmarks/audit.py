"""How often an audit's interval covers the truth, on stories that a judge and people have both rated.

The file has the columns `judge` and `people`, each from 1 to 5. People accept a story at 3.5 or more.
"""

import argparse
import csv
import random
from pathlib import Path
from statistics import mean

from redraft.review.audit import Judged, measure


def accepted_share(rows, threshold):
    return mean(accepted for score, accepted in rows if score >= threshold)


def audits(rows, threshold, sample, wanted, draws):
    for seed in range(draws):
        drawn = random.Random(seed).sample(rows, sample)
        yield measure([Judged(s, s >= threshold, accepted) for s, accepted in drawn], {}, wanted)


def main(file, draws):
    with file.open(newline="") as lines:
        rated = [(float(row["judge"]), float(row["people"])) for row in csv.DictReader(lines)]
    rows = [((judge - 1) / 4, people >= 3.5) for judge, people in rated]
    print(
        "| Passes at | People accept | Sample | Interval covers that | Its mean width |\n|---|---|---|---|---|"
    )
    for grade in (2, 3, 4):
        truth = accepted_share(rows, threshold := (grade - 1) / 4)
        for sample in (50, 200):
            found = [each.passed.share for each in audits(rows, threshold, sample, 0.9, draws)]
            covered = mean(bool(each and each.low <= truth <= each.high) for each in found)
            width = mean(each.high - each.low for each in found if each)
            print(
                f"| {grade} | {truth:.0%} | {sample} | {covered:.1%} | {100 * width:.0f} points |"
            )
    print(
        "\n| Wanted | Sample | Gives a threshold | Gives one that falls short | Too small |\n|---|---|---|---|---|"
    )
    for wanted in (0.5, 0.7, 0.9):
        for sample in (50, 200):
            found = [*audits(rows, 0.25, sample, wanted, draws)]
            given = [each.threshold for each in found if each.threshold is not None]
            wrong = sum(accepted_share(rows, each) < wanted for each in given)
            shares = (len(given) / draws, wrong / draws, mean(each.too_small for each in found))
            print(f"| {wanted:.0%} | {sample} | {' | '.join(f'{each:.1%}' for each in shares)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--draws", type=int, default=1000)
    main(**vars(parser.parse_args()))
