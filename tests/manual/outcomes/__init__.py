"""By page, a function of its Python's names and of what it printed, called in its folder."""

from manual.outcomes import front, guides, methods, reference

OUTCOMES = front.OUTCOMES | guides.OUTCOMES | methods.OUTCOMES | reference.OUTCOMES
