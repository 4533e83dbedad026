"""To be written."""


def plot_sweep() -> None:
    raise NotImplementedError
