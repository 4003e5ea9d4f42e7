"""Cluster the rows of a .npy file with k-means. The file may be larger than memory.

parallel-device run scripts/examples/kmeans.py -- points.npy --clusters 8
"""

import argparse

import numpy as np

SAMPLE = 2000  # rows that the first centres are chosen from


def totals_for(centres):
    """The function for a chunk. What all chunks share is worked out once, here."""
    # Measuring from among the centres keeps the digits of data that lies far from zero.
    origin = centres.mean(axis=0)
    slopes, offsets = -2 * (centres - origin).T, ((centres - origin) ** 2).sum(axis=1)

    def totals(rows):
        """Each cluster's sum of rows from the origin, its count, and the squared distances."""
        rows = np.subtract(rows, origin, dtype=np.float64)
        # |row - centre|^2, less the |row|^2 that all centres share. np.dot releases the GIL.
        scores = np.dot(rows, slopes)
        scores += offsets
        nearest = scores.argmin(axis=1)
        members = np.zeros_like(scores)
        members[np.arange(len(rows)), nearest] = 1
        counts = np.bincount(nearest, minlength=len(centres))
        inertia = max(np.vdot(rows, rows) + np.vdot(scores, members), 0.0)
        return np.dot(members.T, rows), counts, inertia

    return totals


def chunk_rows(centres):
    """Rows for 1 MiB of points or of scores. map_reduce's own choice cannot see the scores."""
    return max(1, 2**17 // max(centres.shape))


def iterate(device, points, centres):
    """One pass: the moved centres, and the counts and squared distances for the given ones."""
    sums, counts, inertia = device.map_reduce(
        totals_for(centres), points, chunk_rows=chunk_rows(centres)
    )
    means = centres.mean(axis=0) + sums / np.maximum(counts, 1)[:, None]
    return np.where(counts[:, None] > 0, means, centres), counts, inertia  # empty ones stay put


def first_centres(points, clusters):
    """k-means++ on a sample: rows far from the centres so far are likelier to be the next."""
    rng = np.random.default_rng(0)
    chosen = rng.choice(len(points), min(len(points), max(SAMPLE, clusters)), replace=False)
    sample = np.asarray(points[np.sort(chosen)], dtype=np.float64)
    centres, gaps, odds = [], np.inf, None
    for _ in range(clusters):
        centres.append(rng.choice(sample, p=odds))
        gaps = np.minimum(gaps, ((sample - centres[-1]) ** 2).sum(axis=1))
        odds = gaps / gaps.sum() if gaps.any() else None
    return np.array(centres)


def blobs(rows, clusters):
    rng = np.random.default_rng(0)
    return rng.choice(rng.normal(0, 10, (clusters, 8)), rows) + rng.normal(size=(rows, 8))


def load(path):
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"is not a complete array of numbers from np.save: {error}") from None


def check(device, points, clusters):
    if points.ndim != 2 or points.shape[1] == 0:
        raise ValueError(f"has shape {points.shape}; reshape it to (points, features)")
    if points.dtype.kind not in "biuf":
        raise ValueError(f"holds {points.dtype}; convert it to integers or floats")
    if len(points) < clusters:
        raise ValueError(f"has {len(points)} row(s), too few for --clusters {clusters}")
    if bad := device.map_reduce(lambda rows: (~np.isfinite(rows).all(axis=1)).sum(), points):
        raise ValueError(f"has NaN or infinity in {bad} row(s); drop or fill them")


def main(device):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="one point a row; without it, points are made up")
    parser.add_argument("--clusters", type=int, default=4)
    parser.add_argument("--iterations", type=int, default=20, help="at most")
    parser.add_argument("--rows", type=int, default=5000, help="of made-up points")
    options = parser.parse_args()
    if min(options.clusters, options.iterations, options.rows) < 1:
        parser.error("--clusters, --iterations and --rows must be at least 1")
    try:
        made_up = options.file is None
        points = blobs(options.rows, options.clusters) if made_up else load(options.file)
        check(device, points, options.clusters)
    except ValueError as error:
        parser.error(f"{options.file or 'the data'} {error}")

    centres = first_centres(points, options.clusters)
    for iteration in range(1, options.iterations + 1):
        before = centres
        centres, counts, inertia = iterate(device, points, before)
        print(f"iteration {iteration:2}  mean squared distance {inertia / len(points):.6g}")
        # Rounding alone moves the centres by far less than this share of their spread.
        if np.abs(centres - before).max() <= 1e-9 * np.ptp(before, axis=0).max():
            break
    print(f"cluster sizes {counts.tolist()}\ncentres\n{centres}")
    return centres
