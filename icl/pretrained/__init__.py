"""TabICL and TabPFN as learners. Each package is imported when its learner is first used.

A *context* is one subset of the rows, with the package's preprocessing fitted on it alone. Both
packages average several differently preprocessed copies of a context, called its *members*.

Axes: N context rows, P columns, Q queries, B members in one forward pass, L quantile levels.
"""

from icl.pretrained.learners import TabICL, TabPFN

__all__ = ["TabICL", "TabPFN"]
