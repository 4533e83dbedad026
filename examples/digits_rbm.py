"""Train an RBM on handwritten digits by CD-1 and by PCD, compare their test log-likelihoods, and draw.

The data are by Alpaydin and Kaynak (1998), from scikit-learn. Writes digits_rbm.png.
"""

import numpy as np
import pandas as pd
import pymc as pm
from matplotlib import pyplot as plt
from sklearn.datasets import load_digits

import pymc_z as pz

HIDDEN = 16


def sheet(images, columns=8):
    framed = np.pad(np.reshape(images, (-1, columns, 8, 8)), [(0, 0), (0, 0), (1, 1), (1, 1)])
    return np.hstack(np.hstack(framed))


def main():
    train, test = np.split(load_digits().data > 7, [1500])
    with pm.Model():
        # Some pixels are never on, so their biases have no estimate without a prior.
        W, b, c = (
            pm.Normal("W", 0, 2, shape=(64, HIDDEN)),
            pm.Normal("b", 0, 5, shape=64),
            pm.Normal("c", 0, 5, shape=HIDDEN),
        )
        pz.RBM("pixels", W, b, c, observed=train)
        fits = {"CD-1": pz.fit(pz.CD(k=1), random_seed=1), "PCD": pz.fit("pcd", random_seed=1)}

    figure, axes = plt.subplots(1, 3, figsize=(11, 4.2), layout="constrained")
    axes[0].imshow(sheet(test[:64]), cmap="gray_r")
    axes[0].set_title("digits held out")
    scores = {}
    for (name, fit), ax in zip(fits.items(), axes[1:], strict=True):
        scores[name] = fit.log_likelihood(test)
        print(f"{name}: test {scores[name]}")
        print(f"  {pz.exact(fit.model)}\n  {pz.ais(fit.model, random_seed=1)}")
        draws = pz.sample_chains(1, chains=64, tune=5000, model=fit.model, random_seed=1)
        ax.imshow(sheet(draws.posterior["pixels"].to_numpy()), cmap="gray_r")
        ax.set_title(f"draws after {name}: {scores[name].value:.2f} nats a digit")
    gain = pd.Series(scores["PCD"].pointwise - scores["CD-1"].pointwise)
    print(f"PCD less CD-1: {gain.mean():+.2f} ± {gain.sem():.2f} nats a digit")
    for ax in axes:
        ax.set_axis_off()
    figure.savefig("digits_rbm.png", dpi=120)
    print("Wrote digits_rbm.png")


if __name__ == "__main__":
    main()
