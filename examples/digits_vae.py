"""Train a variational autoencoder on handwritten digits at several β, and score each on digits held out.

The loss is distortion + β × rate. Each model's ELBO and importance-weighted bound lie below its test
log-likelihood, which `pz.estimate_rows` gives for every digit at once.

The data are by Alpaydin and Kaynak (1998), from scikit-learn. Writes digits_vae.png.
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from matplotlib import pyplot as plt
from scipy import special, stats
from sklearn.datasets import load_digits

import pymc_z as pz

PIXELS, HIDDEN, LATENT = 64, 32, 6
BETAS = 0.25, 0.5, 1.0, 2.0
STEPS, BATCH, BOUND_DRAWS = 2000, 100, 64
# The encoder's two layers, then the decoder's. The last row of each holds its biases.
LAYERS = [(PIXELS + 1, HIDDEN), (HIDDEN + 1, 2 * LATENT), (LATENT + 1, HIDDEN), (HIDDEN + 1, PIXELS)]


def network(x, first, second, tanh):
    return tanh(x @ first[:-1] + first[-1]) @ second[:-1] + second[-1]


def encode(x, weights, math=pt):
    """The mean and the standard deviation of q(z | x)."""
    out = network(x, *weights[:2], math.tanh)
    return out[:, :LATENT], math.exp(out[:, LATENT:])


def decode(z, weights, math=pt):
    """Each pixel's log odds."""
    return network(z, *weights[2:], math.tanh)


def gradient_function():
    """β is an input, so one compiled function trains every model."""
    x, noise, beta = pt.matrix("x"), pt.matrix("noise"), pt.scalar("beta")
    weights = [pt.matrix(shape=shape) for shape in LAYERS]
    mu, sd = encode(x, weights)
    logits = decode(mu + sd * noise, weights)
    distortion = (pt.softplus(logits) - x * logits).sum()
    rate = ((mu**2 + sd**2 - 1) / 2 - pt.log(sd)).sum()
    gradients = pt.grad((distortion + beta * rate) / BATCH, weights)
    return pytensor.function([x, noise, beta, *weights], gradients, mode="NUMBA")


def trained(gradients, digits, beta):
    """By Adam, with a step that falls to zero."""
    rng = np.random.default_rng(1)
    weights = [rng.normal(0, 0.1, shape) for shape in LAYERS]
    means, squares = ([np.zeros(shape) for shape in LAYERS] for _ in range(2))
    for step in range(1, STEPS + 1):
        batch = digits[rng.integers(len(digits), size=BATCH)]
        slopes = gradients(batch, rng.normal(size=(BATCH, LATENT)), beta, *weights)
        size = 0.01 * (1 - step / STEPS) * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        for weight, mean, square, slope in zip(weights, means, squares, slopes, strict=True):
            mean += 0.1 * (slope - mean)
            square += 0.001 * (slope**2 - square)
            weight -= size * mean / (np.sqrt(square) + 1e-8)
    return weights


def weighted_bound(digits, weights):
    """The log mean of several weights p(x, z) / q(z | x), averaged over the digits."""
    q = stats.norm(*encode(digits, weights, np))
    z = q.rvs((BOUND_DRAWS, len(digits), LATENT), random_state=1)
    log_likelihood = special.log_expit((2 * digits - 1) * decode(z, weights, np)).sum(axis=-1)
    log_weights = log_likelihood + (stats.norm.logpdf(z) - q.logpdf(z)).sum(axis=-1)
    return np.mean(special.logsumexp(log_weights, axis=0) - np.log(BOUND_DRAWS))


def scores(digits, weights):
    """In nats a digit."""
    encoder = pm.Normal.dist(*encode(digits, weights, np))
    with pm.Model():
        z = pm.Normal("z", shape=(len(digits), LATENT))
        pm.Bernoulli("pixels", logit_p=decode(z, weights), observed=digits)
        bound = pz.elbo(reference=encoder, draws=1024, random_seed=1)
        rows = pz.estimate_rows(reference=encoder, target_se=0.05, random_seed=1)
    return {
        "ELBO": bound.value / len(digits),
        f"bound, k={BOUND_DRAWS}": weighted_bound(digits, weights),
        "AIS": rows.mean,
        "AIS error": rows.mean_se,
        "rate": bound.rate / len(digits),
        "distortion": bound.distortion / len(digits),
    }


def plot(table):
    figure, (plane, bounds) = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
    for beta, row in table.iterrows():
        (point,) = plane.plot(row["rate"], row["distortion"], "o", label=f"β = {beta:g}")
        # Rate + distortion is minus the ELBO, so no encoder can take this decoder below the line.
        plane.axline((0, -row["AIS"]), slope=-1, color=point.get_color(), linewidth=0.8, linestyle="--")
    plane.set(xlabel="rate (nats a digit)", ylabel="distortion (nats a digit)", xlim=(0, None))
    plane.set_title("each model, and its limit: rate + distortion = −log p(x)")
    plane.legend()
    table.iloc[:, 2::-1].plot(ax=bounds, marker="o", logx=True, color=["black", "dimgray", "silver"])
    bounds.set(ylabel="nats a digit", title="the test log-likelihood and its lower bounds")
    bounds.set_xticks(BETAS, map("{:g}".format, BETAS))
    bounds.minorticks_off()
    figure.savefig("digits_vae.png", dpi=120)
    print("Wrote digits_vae.png")


def main():
    train, test = np.split((load_digits().data > 7).astype(float), [1500])
    gradients = gradient_function()
    table = pd.DataFrame([scores(test, trained(gradients, train, beta)) for beta in BETAS], BETAS)
    print(table.rename_axis("β").round(3).to_string())
    plot(table.rename_axis("β"))


if __name__ == "__main__":
    main()
