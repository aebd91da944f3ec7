"""The envs that score a policy elsewhere than it trained: in drawn worlds, or another simulator."""

from collections.abc import Iterator
from itertools import count, islice

from kuaisim.core.errors import InputError
from kuaisim.core.seeding import derive_seed
from kuaisim.envs.base import TaskEnv
from kuaisim.simulator.models.known_truth import LabelMatrixModel
from kuaisim.simulator.simulator import Simulator


def envs_elsewhere(
    home: TaskEnv, simulator: Simulator, worlds: int, seed: int
) -> Iterator[TaskEnv]:
    """Yield envs of `simulator` with the settings of `home`, which share its number of episodes.

    There is one for each drawn world, or with no `worlds` one for the average world.
    """
    check_can_score(home.simulator, simulator, worlds)
    if worlds > home.users:
        raise InputError(f"worlds is {worlds}, with only {home.users} users to split. Lower it.")
    has_own_lists = home.candidates is not None and home.candidates.by_user
    if has_own_lists and not home.simulator.catalogue.user_ids.equals(simulator.catalogue.user_ids):
        raise InputError(
            "candidates for each user need the same users in the simulator that scores as in the "
            "one that trains. Give one list for everyone."
        )

    def env(users: int, world: int | None, *stream: int) -> TaskEnv:
        return type(home)(
            simulator,
            home.settings.model_copy(update={"world": world}),
            users=users,
            seed=derive_seed(seed, "evaluation", *stream),
            action="slate",
            autoreset=False,
            evaluating=True,
            replaces_repeats=False,
        )

    if not worlds:
        whole = env(home.users, None)
        people = len(whole.cohort.eligible)
        yield env(people, None) if replays_people(simulator) and people < home.users else whole
    drawn = (derive_seed(seed, "evaluation world", number) for number in count())
    unseen = (world for world in drawn if world != home.settings.world)
    for number, world in enumerate(islice(unseen, worlds)):
        yield env(len(range(number, home.users, worlds)), world, number)


def where_scored(worlds: int, simulator: str | None) -> str | None:
    """Complete "scored in", given the name of the simulator that scores, if it is another."""
    drawn = f"{worlds} drawn world{'s' if worlds > 1 else ''}" if worlds else None
    return " of ".join(filter(None, (drawn, simulator))) or None


def replays_people(simulator: Simulator) -> bool:
    """Whether a user's second episode would only repeat the first, and so narrow the intervals."""
    return isinstance(simulator.model, LabelMatrixModel)


def check_can_score(home: Simulator, simulator: Simulator, worlds: int) -> None:
    """Refuse a simulator in which a policy from `home` would not mean the same."""
    if worlds and not simulator.model.has_worlds:
        raise InputError(
            f"worlds: the model of {simulator.name}, {simulator.model_name}, has no posterior to "
            "draw worlds from. Set it to 0, or fit a log of impressions with the default model."
        )
    ours, theirs = home.catalogue, simulator.catalogue
    if not ours.item_ids.equals(theirs.item_ids):
        shared = int(ours.item_ids.isin(theirs.item_ids).sum())
        raise InputError(
            f"the simulator that scores needs the same items, in the same order, as the one that "
            f"trains. They have {theirs.n_items:,} and {ours.n_items:,}, and share {shared:,}. "
            "Keep only the shared items in both logs, and fit with --min-interactions 1."
        )
    if ours.behaviours != theirs.behaviours or home.preset != simulator.preset:
        raise InputError(
            f"the simulator that scores has the behaviours {', '.join(simulator.behaviours)} and "
            f"the {simulator.preset} preset, and the one that trains has "
            f"{', '.join(home.behaviours)} and the {home.preset} preset. Fit both alike, with the "
            "same primary and negative behaviours."
        )
