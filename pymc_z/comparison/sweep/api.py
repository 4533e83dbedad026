"""To be written."""


def sweep() -> None:
    raise NotImplementedError


def sequential() -> None:
    raise NotImplementedError
