"""To be written."""


def plot_inclusion() -> None:
    raise NotImplementedError
