"""The algorithms that an experiment can name."""

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.ddpg import DDPG

ALGORITHMS: dict[str, type[Algorithm]] = {"ddpg": DDPG}
