"""Models in many spellings, and the densities that are read from them."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from scipy import sparse

import pymc_z as pz
from pymc_z.graph.space import Space
from pymc_z.structure.density import read


def density_of(model):
    return read(Space(model, integrable=True, as_written=True))


class Identity(Op):
    """A user's Op that has the name of one of PyTensor's, and does something else."""

    def __init__(self, function):
        self.function = function

    def make_node(self, x):
        return Apply(self, [pt.as_tensor(x)], [pt.dvector()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.array(self.function(inputs[0]), float)


def recurrence(x):
    return pytensor.scan(lambda new, old: 0.5 * old + new, [x], [pt.zeros((), "float64")])[0]


def looped(x, steps):
    total = x[0]
    for step in range(steps):
        total = 0.5 * total + x[step % 6] * x[0] - 0.25 * total.sum()
    return total


BAND = np.eye(6) + np.eye(6, k=1) / 2
ORDER, MASK = np.array([4, 0, 0, 5, 2, 1]), np.array([1, 0, 1, 1, 0, 0], bool)
Y = np.array([0.3, -1.2, 0.8, 2.0, -0.4, 1.1])

# Of six real numbers x, and of six labels z with three levels.
EXPRESSIONS = {
    "slices": lambda x, z: x[1:] * z[:-1] + x[::-1][:5],
    "fixed indices": lambda x, z: x[ORDER] * z[ORDER[::-1]],
    "varying index": lambda x, z: x[z] * Y,
    "varying scalar index": lambda x, z: x[z[0]] * x.reshape((3, 2))[z[1]],
    "two varying indices": lambda x, z: pt.outer(x[:3], x[3:])[z[:-1], z[1:]],
    "varying columns": lambda x, z: x.reshape((2, 3))[:, z],
    "parted indices": lambda x, z: (x.reshape((3, 2, 1)) * Y[:3])[z, :, z[::-1]],
    "index with a new axis": lambda x, z: x.reshape((2, 3))[None, :, z[:2]] * z[2],
    "index of labels by labels": lambda x, z: z[z] * x,
    "index by a real": lambda x, z: (x * z)[(x > 0).astype(int)],
    "take along axis": lambda x, z: pt.take_along_axis(x[:, None] * Y[:3], z[:, None], 1),
    "mask": lambda x, z: (x * z)[MASK] * x[~MASK],
    "mask of two axes": lambda x, z: (x * z).reshape((2, 3))[MASK.reshape(2, 3)],
    "masking product": lambda x, z: MASK * x * z + pt.switch(MASK, x[::-1], z[::-1]),
    "set": lambda x, z: pt.set_subtensor(x[1:3], z[4:]),
    "set by indices": lambda x, z: pt.set_subtensor((x * z)[[3, 0]], x[5] * z[1]),
    "increment with repeats": lambda x, z: pt.inc_subtensor(x[ORDER], z * x),
    "increment at labels": lambda x, z: pt.inc_subtensor(x[z[:3]], x[3:]),
    "set at a label": lambda x, z: pt.set_subtensor(x.reshape((3, 2))[z[0]], z[1] * x[0]),
    "one hot": lambda x, z: pt.extra_ops.to_one_hot(z, 3) @ x[:3],
    "set at pairs of labels": lambda x, z: pt.set_subtensor(pt.outer(x[:3], x[3:])[z[:2], z[4:]], x[:2]),
    "labels as index and value": lambda x, z: pt.inc_subtensor(x.reshape((2, 3))[:, z[:2]], z[:2]),
    "cumulative": lambda x, z: pt.cumsum((x * z).reshape((2, 3)), axis=1) + pt.cumprod(x)[:3],
    "reductions": lambda x, z: (x + z).reshape((2, 3)).max(axis=0) * x.reshape((3, 2)).prod(axis=-1),
    "argmax": lambda x, z: (x + z).reshape((2, 3)).argmax(axis=1),
    "softmax": lambda x, z: pt.special.softmax((x + z).reshape((3, 2)), axis=0),
    "dot": lambda x, z: pt.dot(BAND, x * z) + pt.dot(x + z, BAND),
    "dot of matrices": lambda x, z: x.reshape((2, 3)) @ z.reshape((3, 2)) @ BAND[:2, :2],
    "inner product": lambda x, z: pt.dot(x, z),
    "einsum": lambda x, z: pt.einsum("ij,ij->i", x.reshape((3, 2)), z.reshape((3, 2))),
    "batched product": lambda x, z: x.reshape((3, 1, 2)) @ z.reshape((3, 2, 1)),
    "batched solve": lambda x, z: pt.linalg.solve(np.eye(2) * (1 + z[:3, None, None]), x.reshape((3, 2, 1))),
    "joins": lambda x, z: pt.concatenate([x[:2] * z[:2], z[3:], pt.stack([x[0], z[2] * x[1]])]),
    "copies": lambda x, z: pt.repeat(x * z, 2) + pt.tile(z, 2) + pt.broadcast_to(x[0] * z[0], (12,)),
    "roll and diagonal": lambda x, z: pt.roll(x * z, 1) + pt.diag(pt.outer(x, z)),
    "sort": lambda x, z: pt.sort((x + z)[:3]),
    "sparse": lambda x, z: ps.structured_dot(sparse.csr_matrix(BAND), (x * z)[:, None]),
    "sparse row": lambda x, z: ps.dot(ps.as_sparse_variable(sparse.csr_matrix(BAND[:1])), x * z),
    "varying sparse": lambda x, z: ps.dense_from_sparse(ps.csr_from_dense(pt.outer(x[:2], z[:2])).T),
    "scan": lambda x, z: recurrence(x * z),
    "scan of labels": lambda x, z: recurrence(z[:3]) * x[:3],
    "user's Op": lambda x, z: Identity(np.flip)(x * z) * Y,
    "user's Op of labels": lambda x, z: Identity(np.cumsum)(z[:3]) * x[:3],
    "single precision": lambda x, z: x.astype("float32") * z.astype("float32"),
    "empty": lambda x, z: x[:0] * z[0] + x[1] + pt.dot(x[:0], z[:0]),
    "scaled sums": lambda x, z: (x * z).sum() * x[0] - (x[:, None] + z[:2]).mean() / (2 + z[0]),
    "twice": lambda x, z: pt.stack([x[0], x[0], z[0] * x[1], z[0] * x[1]]),
    "loop": lambda x, z: looped(x, 40) + z[0],
}


def with_expression(name):
    """Its sum tests how terms are split, and the sum of its sines what each element depends on."""
    with pm.Model() as model:
        x, z = pm.Normal("x", shape=6), pm.Categorical("z", [0.2, 0.3, 0.5], shape=6)
        value = EXPRESSIONS[name](x, z)
        pm.Potential("plain", value.sum())
        pm.Potential("curved", pt.sin(value).sum())
    return model


def independent(n=5):
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=n)
    pm.Normal("y", pm.Normal("mean", shape=3)[z], pm.HalfNormal("sd", shape=3)[z], observed=np.resize(Y, n))


def chain(n=6, states=2):
    z, moves = pm.Categorical("z", np.ones(states) / states, shape=n), pm.Dirichlet("T", np.eye(states) + 1)
    pm.Potential("chain", pm.logp(pm.Categorical.dist(p=moves[z[:-1]]), z[1:]))
    pm.Normal("y", pm.Normal("mean", shape=states)[z], observed=np.resize(Y, n))


def scalar_chain():
    moves, mean, z = pm.Dirichlet("T", np.ones((2, 2))), pm.Normal("mean", shape=2), pm.Bernoulli("z", 0.3)
    for step in range(3):
        z = pm.Categorical(f"z{step}", moves[z])
        pm.Normal(f"y{step}", mean[z], observed=Y[step])


def second_order(n=7):
    z = pm.Bernoulli("z", 0.4, shape=n)
    pm.Potential("chain", pm.Normal("a", shape=(2, 2, 2))[z[:-2], z[1:-1], z[2:]])


def tree():
    z = pm.Bernoulli("z", 0.5, shape=7)
    pm.Potential("tree", pm.Normal("a") * pt.eq(z[1:], z[np.arange(6) // 2]) * Y)


def star(n=4):
    z = pm.Bernoulli("z", pm.Beta("p", 2, 2, shape=3)[pm.DiscreteUniform("hub", 0, 2)], shape=n)
    pm.Normal("y", z, observed=np.resize(Y, n))


def unequal():
    a = pm.Binomial("a", [1, 3, 0], pm.Beta("p", 2, 2))
    b = pm.DiscreteUniform("b", [-2, 1, 5], [0, 2, 6])
    pm.Normal("y", a * b + pm.Normal("shift") * a[::-1], observed=Y[:3])


def imputed():
    x = pm.Bernoulli("x", pm.Beta("p", 2, 2), observed=np.ma.array([1, 0, 0, 1, 1, 0], mask=MASK))
    pm.Normal("y", pm.Normal("b") * x, observed=Y)


def occupancy():
    z = pm.Bernoulli("z", pm.Beta("psi", 2, 2), shape=3, initval=np.ones(3, int))
    pm.Bernoulli("y", z[:, None] * pm.Beta("p", 2, 2), observed=[[0, 0], [0, 1], [0, 0]])
    pm.Poisson("count", z * pm.Exponential("rate", 1), observed=[0, 2, 0])


def invalid_scales():
    """Level 0 gives a negative scale and level 1 a scale of zero, where the formulas are NaN or infinite."""
    z = pm.DiscreteUniform("z", 0, 3, shape=2, initval=[3, 3])
    pm.Normal("y", pm.Normal("mean"), (z - 1) * pm.HalfNormal("sd"), observed=Y[:2])


def sometimes_invalid():
    z = pm.Bernoulli("z", 0.5, shape=3)
    pm.Normal("y", 0, pt.sqrt(1 + 2 * z * pm.Normal("b")), observed=Y[:3])


def left_to_right():
    z, p = pm.Bernoulli("z", 0.5, shape=5), pm.Beta("p", 2, 2)
    pm.Potential("chain", pt.log(pt.stack([1 - p, p, 0.0, 1.0]).reshape((2, 2))[z[:-1], z[1:]]))


def rarely_coupled(n=7):
    z = pm.Bernoulli("z", 0.05, shape=n)
    pm.Potential("all on", pt.switch(pt.all(z), 3.0 * n, 0.0))
    pm.Normal("y", pm.Normal("b") * z, observed=np.resize(Y, n))


def lattice():
    z = 2 * pm.Bernoulli("z", 0.5, shape=(3, 3)) - 1
    pm.Potential("bonds", pm.Normal("J") * ((z[1:] * z[:-1]).sum() + (z[:, 1:] * z[:, :-1]).sum()))


def energy():
    z = pz.Energy("z", energy=lambda s: -0.4 * (s[1:] * s[:-1]).sum(), shape=6, support="spin")
    pm.Normal("y", pm.Normal("b") * z, observed=Y)


def change_point():
    before = np.arange(6) < pm.DiscreteUniform("z", 0, 20) / 3
    pm.Normal("y", pt.switch(before, pm.Normal("a"), pm.Normal("b")), observed=Y)


def multivariate():
    z = pm.Bernoulli("z", 0.4, shape=3)
    pm.MvNormal("y", pm.Normal("mean", shape=(2, 2))[z], BAND[:2] @ BAND[:2].T, observed=Y.reshape(3, 2))


def covariances():
    z, covs = pm.Bernoulli("z", 0.4, shape=3), pm.HalfNormal("s", shape=(2, 1, 1)) * np.eye(2) + 0.2
    pm.MvNormal("y", np.zeros(2), covs[z], observed=Y.reshape(3, 2))


def bounded_counts():
    n = pm.Truncated("n", pm.Poisson.dist(pm.Gamma("rate", 2, 1)), upper=5, shape=2, initval=[4, 4])
    pm.Binomial("y", n, pm.Beta("p", 2, 2), observed=[0, 3])
    pm.Gamma("size", n * pm.HalfNormal("each"), 1, observed=[0.5, 2.0])


def topics():
    z = pt.extra_ops.to_one_hot(pm.Bernoulli("z", 0.4, shape=4), 2)
    pm.Categorical("y", z @ pm.Dirichlet("words", np.ones((2, 3))), observed=[0, 2, 1, 0])


def censored():
    unseen = pm.Normal.dist(pm.Normal("mean", shape=2)[pm.Bernoulli("z", 0.4, shape=6)])
    pm.Censored("y", unseen, -1, 1, observed=Y.clip(-1, 1))


def with_nothing():
    z = pm.Bernoulli("z", 0.4, shape=3)
    nothing = pm.Bernoulli("none", 0.5, shape=0).sum() + pm.Normal("empty", shape=0).sum()
    pm.Normal("y", z * pm.Normal("b") + nothing, observed=Y[:3])


LABELLED = [independent, chain, scalar_chain, second_order, tree, star, unequal, imputed, occupancy]
LABELLED += [invalid_scales, sometimes_invalid, left_to_right, rarely_coupled, lattice, energy, censored]
LABELLED += [change_point, multivariate, covariances, bounded_counts, topics, with_nothing]


def model_of(build, *sizes):
    with pm.Model() as model:
        build(*sizes)
    return model
