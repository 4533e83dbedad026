"""`estimate_z`, the front door: for ordinary models, and for those with an observed energy."""

from concurrent.futures import Executor
from os import PathLike
from typing import Any

import pymc as pm

from pymc_z import compat
from pymc_z.graph.compiler.compiling import chosen_backend
from pymc_z.graph.space import model_in_use
from pymc_z.posterior.evidence import evidence_of
from pymc_z.results.evidence import Evidence
from pymc_z.runtime.locking import serialised


@serialised
def estimate_z(
    model: pm.Model | None = None,
    *,
    idata: compat.Trace = None,
    target_se: float | None = None,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    reference: Any = None,
    prior: Any = None,
    allow_improper: bool = False,
    normaliser: str = "auto",
    backend: str | None = None,
    executor: Executor | None = None,
    checkpoint: str | PathLike[str] | None = None,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
) -> Evidence:
    """Estimate log Z by the method that suits the model, and say which in ``method``.

    Z is the integral of the model's density with every prior normalised: the partition function of an
    energy model, and the marginal likelihood of a model with data.

    Past 12 dimensions or a few thousand rows, it first uses the model's structure: it sums out labels,
    integrates out normal or nearly normal latent variables, and draws the few that are left by adaptive
    importance sampling. ``notes`` says what was reduced. The rest applies to small models, and wherever that
    fails a check.

    With a trace this is `bridge`, unless any check on it fails. Otherwise it is `exact` in one or two
    dimensions, or for a discrete energy that takes about a second to sum. Elsewhere it is `ais` if a short
    path is enough, and `smc` for very many modes, bent ridges, first-order transitions and black-box
    likelihoods. For a small ``target_se`` it may be `importance` from a `Flow`. ``notes`` gives the reason.

    An observed energy's own Z(θ) is part of the likelihood. It is summed in the graph, as by
    `normalised_model`, where that is quick. Otherwise it is estimated, and n rows bring n times its error.

    Parameters
    ----------
    model
        By default, the model in context.
    idata
        A trace of this model.
    target_se
        The standard error to reach. By default 0.02, or less where that costs only tenths of a second, but a
        bridge is accepted up to 0.05; and 0.035, with 0.1 accepted, where an observed energy's Z is
        estimated.
    max_evaluations
        A limit on the whole call's evaluations of the density, with its search and its checks. By default 10⁸
        or, if that is less, a few minutes' work on two cores. A call that it cuts short says what it needs.
    max_seconds
        A limit on the whole call's wall time, compiling aside, in place of those few minutes. The call
        returns what it has by then, flagged if that is too little.
    reference
        A normalised distribution to anneal from, in the variables' own coordinates: a frozen SciPy
        distribution, a PyMC ``.dist()``, or a dict with one for each free variable. Or a `pm.fit`
        approximation; or ``"flow"`` or a `Flow`, to train one. By default a mixture is fitted.
    prior
        Names of potentials that belong to the prior, not the likelihood. Each is normalised together with
        the variables it depends on. Naming a free variable normalises it together with its ancestors.
        A constraint beside data needs this: name its potential, or pass ``[]`` to count it as data.
    allow_improper
        Accept an improper prior in a model with data. Only ratios between models that share it then
        mean anything.
    normaliser
        For an observed energy: ``"exact"`` or ``"estimated"``, in place of the choice above.
    backend
        ``"jax"`` anneals on JAX's device, such as a GPU. Discrete energies need the default, ``"numba"``.
    executor
        A `concurrent.futures.Executor`, such as Dask's ``client.get_executor()``, for the blocks of the final
        run, and for every stage of a dear density. A seed gives the same result with it and without.
    checkpoint
        A file that keeps each block of the final run, and a dear density's evaluations. After a kill the same
        call resumes from it, to the same answer.
        With or without one, Ctrl-C returns any estimate so far, as not reliable.
    random_seed, cores, progressbar
        As in `pm.sample`. A seed gives the same result on any number of cores.

    Examples
    --------
    >>> pz.estimate_z(model)
    >>> pz.estimate_z(model, idata=pm.sample(model=model))
    """
    return evidence_of(
        model_in_use(model),
        normaliser,
        idata=idata,
        target_se=target_se,
        max_evaluations=max_evaluations,
        max_seconds=max_seconds,
        reference=reference,
        prior=prior,
        allow_improper=allow_improper,
        backend="jax" if chosen_backend(backend) == "jax" else None,
        executor=executor,
        checkpoint=checkpoint,
        random_seed=random_seed,
        cores=cores,
        progressbar=progressbar,
    )
