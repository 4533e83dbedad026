"""A small neural network, with PyMC variables for weights, learns the energy of two half moons.

Writes neural_energy.png.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from matplotlib import pyplot as plt

import pymc_z as pz

HIDDEN = 24


def moons(count, rng):
    angle, side = rng.uniform(0, np.pi, count), rng.choice([-1, 1], (count, 1))
    return side * np.column_stack([np.cos(angle) - 0.5, np.sin(angle) - 0.25]) + rng.normal(
        0, 0.1, (count, 2)
    )


def energy(x, w1, b1, w2, b2, w3):
    # tanh is bounded, so the last term alone decides the tails, and Z is finite whatever the weights.
    return pt.tanh(pt.tanh(x @ w1 + b1) @ w2 + b2) @ w3 + (x**2).sum() / 2


def main():
    rng = np.random.default_rng(0)
    train, test = moons(4000, rng), moons(4000, rng)
    shapes = {"w1": (2, HIDDEN), "b1": HIDDEN, "w2": (HIDDEN, HIDDEN), "b2": HIDDEN, "w3": HIDDEN}
    with pm.Model(coords={"axis": ["across", "up"]}):
        weights = [pm.Normal(name, 0, 2, shape=shape) for name, shape in shapes.items()]
        pz.Energy("x", *weights, energy=energy, observed=train, dims="axis")
        fit = pz.fit("nce", random_seed=rng)
    print(fit)
    print("Held out:", fit.log_likelihood(test))
    evidence = pz.ais(fit.model, random_seed=rng)
    print(f"NCE's own log Z = {fit.log_z:.3f}; by annealing, {evidence}")

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 3.8), layout="constrained")
    pz.plot_loss(fit, ax=left)
    pz.plot_energy(fit, ax=middle)
    right.scatter(*evidence.idata["posterior"]["x"].to_numpy().reshape(-1, 2).T, s=4, linewidths=0)
    right.set(title="draws from the fitted energy", xlim=middle.get_xlim(), ylim=middle.get_ylim())
    figure.savefig("neural_energy.png", dpi=120)
    print("Wrote neural_energy.png")


if __name__ == "__main__":
    main()
