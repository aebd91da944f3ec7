"""The algorithms that an experiment can name."""

from kuaisim.algorithms.a2c import A2C
from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.bc import BC
from kuaisim.algorithms.bcq import BCQ
from kuaisim.algorithms.cem import CEM
from kuaisim.algorithms.cf import CF
from kuaisim.algorithms.cql import CQL
from kuaisim.algorithms.ddpg import DDPG
from kuaisim.algorithms.gfn4rec import GFN4Rec
from kuaisim.algorithms.gfn4retention import GFN4Retention
from kuaisim.algorithms.grpo import GRPO
from kuaisim.algorithms.hac import HAC
from kuaisim.algorithms.listcvae import ListCVAE
from kuaisim.algorithms.ppo import PPO
from kuaisim.algorithms.prm import PRM
from kuaisim.algorithms.rllib_policy import RLLIB_ALGORITHMS, RLlibPolicy
from kuaisim.algorithms.rlur import RLUR
from kuaisim.algorithms.sac import SAC
from kuaisim.algorithms.sasrec import SASRec
from kuaisim.algorithms.settings import AlgorithmSettings, GroupSettings, ReplaySettings
from kuaisim.algorithms.slateq import SlateQ
from kuaisim.algorithms.slot_ppo import SlotPPO
from kuaisim.algorithms.sqn import SQN
from kuaisim.algorithms.td3 import TD3
from kuaisim.algorithms.tiger import Tiger
from kuaisim.algorithms.topk_reinforce import TopKReinforce
from kuaisim.core.errors import InputError, unknown
from kuaisim.core.plugins.loading import PluginKind, is_plugin
from kuaisim.envs.registry import TASKS

ALGORITHMS: dict[str, type[Algorithm]] = {
    "cf": CF,
    "listcvae": ListCVAE,
    "prm": PRM,
    "gfn4rec": GFN4Rec,
    "ddpg": DDPG,
    "td3": TD3,
    "a2c": A2C,
    "hac": HAC,
    "slateq": SlateQ,
    "topk_reinforce": TopKReinforce,
    "slot_ppo": SlotPPO,
    "cem": CEM,
    "rlur": RLUR,
    "gfn4retention": GFN4Retention,
    "ppo": PPO,
    "sac": SAC,
    "bc": BC,
    "sqn": SQN,
    "bcq": BCQ,
    "cql": CQL,
    "sasrec": SASRec,
    "tiger": Tiger,
    "grpo": GRPO,
}
_NEEDED_SETTINGS = {"replay": ReplaySettings, "groups": GroupSettings}
_PLUGINS = PluginKind("algorithm", Algorithm, ALGORITHMS)


def algorithm_named(name: str) -> type[Algorithm]:
    """Find a built-in algorithm, one of RLlib's, or a plug-in named as `package.module:Class`."""
    if name in ALGORITHMS:
        return ALGORITHMS[name]
    if name in RLLIB_ALGORITHMS:
        return RLlibPolicy
    if name.startswith("rllib:"):
        raise unknown("algorithm of RLlib's", name, RLLIB_ALGORITHMS)
    if not is_plugin(name):  # An experiment's names are checked earlier, so a policy has this one.
        raise InputError(f"unknown algorithm {name!r}. If it is a newer one, upgrade kuaisim.")
    kind: type[Algorithm] = _PLUGINS.class_of(name)
    _check_class_attributes(name, kind)
    return kind


def _check_class_attributes(name: str, kind: type[Algorithm]) -> None:
    for attribute, choices in {
        "action_kind": ("slate", "hyper", "fusion", "vector"),
        "learns_from": ("replay", "steps", "sessions", "episodes", "groups"),
    }.items():
        if getattr(kind, attribute, None) not in choices:
            raise InputError(f"{name} must set {attribute} to one of: {', '.join(choices)}.")
    if not set(kind.tasks) <= set(TASKS):
        raise InputError(f"{name} must set tasks to a tuple of some of: {', '.join(TASKS)}.")
    needed = _NEEDED_SETTINGS.get(kind.learns_from, AlgorithmSettings)
    if not issubclass(kind.settings_type, needed):
        raise InputError(f"{name} must set settings_type to {needed.__name__} or a subclass of it.")
