"""Denoise handwritten digits without training on a clean one: by Tweedie's formula, and by Noise2Noise.

Noise2Noise regresses one noisy copy of a digit on another. An energy needs only one copy, but must be told
the noise level. It is fitted to one, and then to the same two as the regression. The sizes and penalties of
both networks were chosen by how well they predict one noisy copy from the other, on training digits held out.

The data are by Alpaydin and Kaynak (1998), from scikit-learn. Writes digits_denoising.png.
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from matplotlib import pyplot as plt
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPRegressor

import pymc_z as pz

SIGMA = 0.25  # pixels run from 0 to 1
HIDDEN, SHOWN = 128, 16


def fit_energy(noisy, method, weight_sd):
    centre = noisy.mean(axis=0)

    def energy(x, W, b, c):
        # The noise's own energy less a convex network: every density of noisy rows has this form.
        z = (x - centre) / SIGMA
        return ((z - b) ** 2).sum() / 2 - pt.softplus(W @ z + c).sum()

    with pm.Model():
        W = pm.Normal("W", 0, weight_sd, shape=(HIDDEN, 64))
        b, c = pm.Normal("b", 0, 1, shape=64), pm.Normal("c", 0, 3, shape=HIDDEN)
        pz.Energy("pixels", W, b, c, energy=energy, observed=noisy)
        return pz.fit(method, batch_size=32, learning_rate=0.005, max_steps=40_000, random_seed=1)


def noise2noise(first, second, noisy):
    both, swapped = np.vstack([first, second]), np.vstack([second, first])
    centre = both.mean(axis=0)
    network = MLPRegressor(hidden_layer_sizes=(256, 256), alpha=1.5, max_iter=500, random_state=1)
    network.fit(np.float32(both - centre), np.float32(swapped - centre))
    return centre + network.predict(noisy - centre)


def strip(images):
    return np.hstack(np.pad(images[:SHOWN].reshape(-1, 8, 8), [(0, 0), (0, 0), (1, 1)]))


def main():
    rng = np.random.default_rng(0)
    train, clean = np.split(load_digits().data / 16, [1500])
    first, second, noisy = (rng.normal(digits, SIGMA) for digits in (train, train, clean))

    from_one = fit_energy(first, "sliced_score_matching", weight_sd=0.08)
    # The mean of two copies has half the noise's variance, and this method's blur puts the other half back.
    from_two = fit_energy(
        (first + second) / 2, pz.DenoisingScoreMatching(sigma=SIGMA / 2**0.5), weight_sd=0.2
    )
    results = {
        "noisy input": noisy,
        "Tweedie, one copy": from_one.denoise(noisy, SIGMA),
        "Tweedie, two copies": from_two.denoise(noisy, SIGMA),
        "Noise2Noise, two copies": noise2noise(first, second, noisy),
    }

    errors = pd.DataFrame({name: np.mean((images - clean) ** 2, axis=1) for name, images in results.items()})
    print(f"Mean squared error against the {len(clean)} clean test digits:")
    for name, error in errors.items():
        print(f"  {name:<24} {error.mean():.4f} ± {error.sem():.4f}")
    for name in "Tweedie, one copy", "Tweedie, two copies":
        gap = errors[name] - errors["Noise2Noise, two copies"]
        print(f"{name}, less Noise2Noise: {gap.mean():+.4f} ± {gap.sem():.4f}")

    rows = {"clean": clean} | {f"{name}: error {errors[name].mean():.4f}": x for name, x in results.items()}
    figure, axes = plt.subplots(len(rows), figsize=(11, 5), layout="constrained")
    for (title, images), ax in zip(rows.items(), axes, strict=True):
        ax.imshow(strip(images), cmap="gray_r", vmin=0, vmax=1)
        ax.set_title(title, loc="left")
        ax.set_axis_off()
    figure.savefig("digits_denoising.png", dpi=120)
    print("Wrote digits_denoising.png")


if __name__ == "__main__":
    main()
