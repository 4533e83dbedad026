"""To be written."""


def hypothesis() -> None:
    raise NotImplementedError
