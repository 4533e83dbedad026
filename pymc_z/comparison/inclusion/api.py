"""To be written."""


def inclusion() -> None:
    raise NotImplementedError
