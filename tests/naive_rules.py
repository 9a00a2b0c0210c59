"""Each rule as its paper states it, in float64 and with no thought for speed."""

import math

import numpy as np


def mean(x):
    return x.mean(0)


def median(x):
    return np.median(x, axis=0)


def trimmed_mean(x, f):
    return np.sort(x, axis=0)[f : len(x) - f].mean(0)


def mean_around_median(x, f):
    def column(values):
        middle = np.median(values)
        nearest = sorted(values, key=lambda value: (abs(value - middle), value))
        return np.mean(nearest[: len(values) - f])

    return np.array([column(values) for values in x.T])


def krum_order(x, neighbors):
    def score(i):
        return sum(sorted(((x[i] - x[j]) ** 2).sum() for j in range(len(x)) if j != i)[:neighbors])

    return sorted(range(len(x)), key=score)


def krum(x, f):
    return x[krum_order(x, len(x) - f - 2)[0]]


def multi_krum(x, f):
    return x[krum_order(x, len(x) - f - 2)[: len(x) - f]].mean(0)


def bulyan(x, f):
    left, picked = list(x), []
    while len(picked) < len(x) - 2 * f:
        picked.append(left.pop(krum_order(np.array(left), max(1, len(left) - f - 2))[0]))
    return mean_around_median(np.array(picked), 2 * f)


def geometric_median(x):
    z = x.mean(0)
    for _ in range(1000):
        weights = 1 / np.maximum(np.linalg.norm(x - z, axis=1), 1e-12)
        z = weights @ x / weights.sum()
    return z


def clipped(x, norm):
    return np.array([row if np.linalg.norm(row) <= norm else row * norm / np.linalg.norm(row) for row in x])


def centered_clipping(x, radius, iterations=1, center=0):
    for _ in range(iterations):
        center = center + clipped(x - center, radius).mean(0)
    return center


def nnm(x, f):
    return np.array([x[np.argsort(np.linalg.norm(x - row, axis=1))[: len(x) - f]].mean(0) for row in x])


def arc(x, f):
    k = math.floor(2 * f * (len(x) - f) / len(x))
    return clipped(x, sorted(np.linalg.norm(x, axis=1), reverse=True)[k])


def zeno(x, loss, parameters, lr, discard, rho):
    scores = [loss(parameters) - loss(parameters - lr * row) - rho * row @ row for row in x]
    return x[np.argsort(scores)[discard:]].mean(0)


def fltrust(x, own):
    trust = np.array([max(0, row @ own / np.linalg.norm(row) / np.linalg.norm(own)) for row in x])
    rescaled = np.array([row * np.linalg.norm(own) / np.linalg.norm(row) for row in x])
    return trust @ rescaled / trust.sum() if trust.any() else 0 * own
