"""Few cases in which every value of one factor still meets every value of each other factor."""

import itertools


def pairwise(*factors):
    def pairs(row):
        return set(itertools.combinations(enumerate(row), 2))

    rows = list(itertools.product(*(range(len(factor)) for factor in factors)))
    missing, chosen = set().union(*map(pairs, rows)), []
    while missing:
        chosen.append(max(rows, key=lambda row: len(pairs(row) & missing)))
        missing -= pairs(chosen[-1])
    return [tuple(factor[place] for factor, place in zip(factors, row, strict=True)) for row in chosen]
