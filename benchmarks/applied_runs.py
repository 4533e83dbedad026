"""Monte Carlo answers that take too long to compute on demand. Running this file prints `RECORDED` anew."""

import math
from collections.abc import Callable

import numpy as np
from applied_answers import (
    UNKNOWN,
    Answer,
    Array,
    by_importance,
    half_normal,
    linear_normal,
    normal,
    pooled,
)
from scipy import linalg, special

RECORDED: dict[tuple[str | int, ...], Answer] = {
    ("pines", 10): (599.4501, 0.0096),
    ("pines", 30): (498.2333, 0.017),
    ("bambi_bernoulli", 30, 20): (-385.6028, 0.0048),
    ("correlated_horseshoe", 30): (-165.1334, 0.0011),
}
_running = False


def recorded(key: tuple[str | int, ...], run: Callable[[], Answer]) -> Answer:
    """NaN at a size that has no record."""
    return run() if _running else RECORDED.get(key, UNKNOWN)


def cox_process(counts: Array, mean: float, covariance: Array, particles: int = 2000) -> Answer:
    """Annealing from the Laplace fit, by moves that follow that normal exactly and are kicked by the rest."""
    rng, cells, temperatures = np.random.default_rng(0), len(counts), 60
    prior_precision, mode = np.linalg.inv(covariance), np.full(cells, mean)
    for _ in range(50):
        rate = np.exp(mode) / cells
        precision = prior_precision + np.diag(rate)
        mode += np.clip(np.linalg.solve(precision, counts - rate - prior_precision @ (mode - mean)), -1, 1)
    root = np.linalg.cholesky(np.linalg.inv(precision))
    laplace = counts @ mode - rate.sum() - (mode - mean) @ prior_precision @ (mode - mean) / 2
    laplace += np.log(np.diag(root)).sum() - np.linalg.slogdet(covariance)[1] / 2

    def remainder(z: Array) -> tuple[Array, Array]:
        """What the quadratic leaves out, and its gradient."""
        d = z @ root.T
        beyond_linear = np.expm1(d) - d
        return (d**2 / 2 - beyond_linear) @ rate, -(beyond_linear * rate) @ root

    z, log_w, angle = rng.normal(size=(particles, cells)), np.zeros(particles), 0.4
    height, slope = remainder(z)
    for beta in np.arange(1, temperatures + 1) / temperatures:
        log_w += height / temperatures
        q, p, new_slope = z, rng.normal(size=z.shape), slope
        before = beta * height - (q**2 + p**2).sum(axis=1) / 2
        for _ in range(4):
            p = p + angle / 2 * beta * new_slope
            q, p = q * math.cos(angle) + p * math.sin(angle), p * math.cos(angle) - q * math.sin(angle)
            new_height, new_slope = remainder(q)
            p = p + angle / 2 * beta * new_slope
        taken = np.log(rng.random(particles)) < beta * new_height - (q**2 + p**2).sum(axis=1) / 2 - before
        z[taken], height[taken], slope[taken] = q[taken], new_height[taken], new_slope[taken]
    return pooled(laplace + log_w)


def logistic_mixed(y: Array, fixed: Array, random: list[Array], scale_priors: list[float]) -> Answer:
    """Importance sampling of the scales, and for each of the coefficients, from their Laplace fit.

    The columns of ``fixed`` are already multiplied by their priors' standard deviations.
    """
    rng, signs = np.random.default_rng(0), 2 * y - 1

    def given(logs: Array, draws: int) -> float:
        x = np.column_stack([fixed, *(math.exp(u) * block for u, block in zip(logs, random, strict=True))])
        mode = np.zeros(x.shape[1])
        for _ in range(8):
            p = special.expit(x @ mode)
            factor = np.linalg.cholesky(x.T * (p * (1 - p)) @ x + np.eye(len(mode)))
            mode += linalg.cho_solve((factor, True), x.T @ (y - p) - mode)
        z = rng.normal(size=(draws, len(mode))) if draws else np.zeros((1, len(mode)))
        z = np.concatenate([z, -z])
        b = mode + linalg.solve_triangular(factor.T, z.T).T
        log_w = special.log_expit(b @ x.T * signs).sum(axis=1) + (normal(b) - normal(z)).sum(axis=1)
        return pooled(log_w)[0] - np.log(np.diag(factor)).sum() + half_normal(logs, scale_priors).sum()

    def with_draws(draws: int) -> Callable[..., Array]:
        return lambda *logs: np.array([given(u, draws) if u.max() < 4 else -np.inf for u in np.array(logs).T])

    return by_importance(with_draws(32), [-0.5] * len(random), 2**12, guide=with_draws(0))


def horseshoe(x: Array, y: Array, global_scale: float) -> Answer:
    """With the coefficients integrated out, and each half-Cauchy scale a function of a standard normal."""
    log_p = linear_normal(x, y)

    def log_f(noise: Array, *normals: Array) -> Array:
        z = np.column_stack(normals)
        scales = 1 / np.tan(np.pi / 2 * special.ndtr(-z))
        likelihood = log_p(global_scale * scales[:, :1] * scales[:, 1:], np.exp(noise))
        return likelihood + normal(z).sum(axis=1) + half_normal(noise)

    return by_importance(log_f, np.zeros(x.shape[1] + 2), 2**19, rounds=5)


def main() -> None:
    import applied_models
    import applied_runs  # the copy that the models see, which is not __main__

    applied_runs._running = True
    for name, *sizes in RECORDED:
        _, log_z, error = getattr(applied_models, str(name))(*sizes)
        print(f"    {(name, *sizes)}: ({log_z:.4f}, {error:.4f}),", flush=True)


if __name__ == "__main__":
    main()
