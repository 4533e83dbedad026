"""Langevin sampling of the double well E(x) = h (x² - 1)²: where it works, and two ways in which it fails.

Writes double_well.png to the current directory.
"""

import arviz as az
import numpy as np
import pymc as pm
from matplotlib.figure import Figure
from scipy import integrate, stats

import pymc_z as pz

CHAINS = 20_000
CENTRE = 0.5  # the top of the barrier is |x| < CENTRE


def energy(x, height):
    return height * (x**2 - 1) ** 2


def exact_mass(low, high):
    def integral(a, b):
        return integrate.quad(lambda x: np.exp(-energy(x, 1)), a, b)[0]

    return integral(low, high) / integral(-np.inf, np.inf)


def ula_central_mass(step_size):
    """P(|x| < CENTRE) under ULA's own stationary law, from its transition matrix on a grid."""
    x = np.arange(-3, 3, 0.005) + 0.0025
    mean = x - step_size / 2 * 4 * x * (x**2 - 1)
    transition = stats.norm.pdf(x, mean[:, None], np.sqrt(step_size))
    transition /= transition.sum(axis=1, keepdims=True)
    # π (I - P) = 0 and Σπ = 1 together give π (I - P + 1) = 1.
    stationary = np.linalg.solve((np.eye(x.size) - transition + 1).T, np.ones(x.size))
    return stationary[np.abs(x) < CENTRE].sum()


def draw_bins(axes, rng):
    idata = pz.sample_chains(1, kernel="ula", chains=CHAINS, tune=2000, step_size=0.01, random_seed=rng)
    edges = np.linspace(-2, 2, 41)
    sampled = np.histogram(idata.posterior["x"], edges)[0] / CHAINS
    exact = np.array(list(map(exact_mass, edges[:-1], edges[1:])))
    print(f"{CHAINS:,} ULA chains: the largest error in a bin is {np.abs(sampled - exact).max():.4f}")
    axes.stairs(sampled, edges, fill=True, alpha=0.5, label="ULA, ε = 0.01")
    axes.plot((edges[:-1] + edges[1:]) / 2, exact, "k.", label="exact")
    axes.set(title=f"The last states of {CHAINS:,} chains", xlabel="x", ylabel="probability of the bin")
    axes.legend(loc="upper center")


def draw_bias(axes, rng):
    exact, fine = exact_mass(-CENTRE, CENTRE), np.linspace(0.002, 0.1, 15)
    print(f"\nP(|x| < {CENTRE}) is {exact:.4f}. Its bias:")
    for step_size in (0.0005, 0.002, 0.01, 0.05, 0.1):
        print(f"  ULA's stationary vector, step {step_size:<6} {ula_central_mass(step_size) - exact:+.5f}")
    axes.plot(fine, [ula_central_mass(e) - exact for e in fine], label="ULA's stationary vector")
    axes.axhline(0, color="black", linewidth=0.8)
    step_sizes = 0.01, 0.05, 0.1
    for kernel, colour in (("ula", "C0"), ("mala", "C1")):
        label, biases, errors = f"{kernel.upper()} chains", [], []
        for step_size in step_sizes:
            settings = {"kernel": kernel, "step_size": step_size, "random_seed": rng}
            x = pz.sample_chains(50, chains=CHAINS, tune=1000, thin=20, **settings).posterior["x"]
            shares = (np.abs(x) < CENTRE).mean("draw").to_numpy()  # one for each independent chain
            biases.append(shares.mean() - exact)
            errors.append(2 * stats.sem(shares))
            print(f"  {label + ',':<24} step {step_size:<6} {biases[-1]:+.5f} ± {errors[-1]:.5f}")
        axes.errorbar(step_sizes, biases, errors, fmt="o", color=colour, label=label)
    axes.set(title="MALA removes ULA's bias", xlabel="step size ε", ylabel=f"bias in P(|x| < {CENTRE})")
    axes.legend()


def draw_traces(axes, height, rng):
    pm.set_data({"height": height})
    starts = {"x": [-1, -1, 1, 1]}
    idata = pz.sample_chains(
        1000, kernel="mala", chains=4, thin=20, step_size=0.01, initvals=starts, random_seed=rng
    )
    r_hat = float(az.rhat(idata)["x"])
    print(f"A barrier of {height:g}: R-hat is {r_hat:.2f}")
    axes.plot(idata.posterior["x"].T, linewidth=0.4)
    axes.set(title=f"Four MALA chains, barrier {height:g}: R-hat {r_hat:.2f}", xlabel="draw", ylabel="x")


def main():
    rng, figure = np.random.default_rng(0), Figure(figsize=(10, 7), layout="constrained")
    (bins, bias), (low, high) = figure.subplots(2, 2)
    with pm.Model():
        pz.Energy("x", pm.Data("height", 1.0), energy=energy)
        draw_bins(bins, rng)
        draw_bias(bias, rng)
        print()
        draw_traces(low, 1.0, rng)
        draw_traces(high, 10.0, rng)
    figure.savefig("double_well.png", dpi=120)
    print("\nWrote double_well.png")


if __name__ == "__main__":
    main()
