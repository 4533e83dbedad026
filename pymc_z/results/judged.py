"""`Judged`: the verdict that results share, and how they print."""

from html import escape

from pymc_z.diagnostics.problem import Problem, as_problems


class Judged:
    """A base for frozen dataclasses. It shows the headline and verdict, then details, problems and notes."""

    problems: tuple[Problem, ...]
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        vars(self).update(problems=as_problems(self.problems), notes=tuple(self.notes))

    @property
    def reliable(self) -> bool:
        return not self.problems

    def _summary(self) -> list[str]:
        """The headline, and any details."""
        raise NotImplementedError

    def _lines(self) -> list[str]:
        headline, *details = self._summary()
        verdict = "reliable" if self.reliable else "NOT RELIABLE"
        method = f" ({self.method})" if hasattr(self, "method") else ""
        remarks = [f"Problem: {text}" for text in self.problems] + [f"Note: {text}" for text in self.notes]
        return [f"{headline}, {verdict}{method}", *details, *remarks]

    def __repr__(self) -> str:
        return "\n  ".join(self._lines())

    def _repr_html_(self) -> str:
        headline, *rest = map(escape, self._lines())
        items = "".join(f"<li>{line}</li>" for line in rest)
        body = f"<p><strong>{headline}</strong></p>" + (items and f"<ul>{items}</ul>")
        # Or a notebook would set whatever lies between two "$" as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
