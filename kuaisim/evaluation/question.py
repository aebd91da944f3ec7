"""The question that a comparison answers, and whether it is well posed."""

from collections.abc import Iterator

import torch

from kuaisim.envs.base import TaskEnv
from kuaisim.envs.trajectories import Trajectories
from kuaisim.evaluation.simulation import Episodes
from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.simulator import Simulator

_MOST_FILLER = 0.2
_MOSTLY = 0.5
_FEW_REPEATS = 0.01


def reward_words(env: TaskEnv) -> str:
    """Name what an item's reward counts, such as `click` or `click + 2 x like`."""
    names = [*env.simulator.behaviours, *env.simulator.amounts]
    weights = [*env.reward_weights.tolist(), *env.amount_weights.tolist()]
    terms = [
        name if weight == 1 else f"{weight:g} x {name}"
        for name, weight in zip(names, weights, strict=True)
        if weight
    ]
    return " + ".join(terms).replace("+ -", "- ")


def question(env: TaskEnv) -> str:
    """Say in one sentence what the verdict is about."""
    simulator, reward = env.simulator, f"reward ({reward_words(env)})"
    users = f"the users of {simulator.name}"
    assuming = ", ".join(env.settings.scenario or ())
    assuming = assuming and f", assuming the scenario {assuming}"
    if env.tier == "retention":
        return f"Would {users} come back sooner with B than with A, by the return rule{assuming}?"
    if env.tier == "session":
        return (
            f"Would B earn more {reward} than A in a session with {users}, who leave by the leave "
            f"rule{assuming}?"
        )
    if simulator.report and simulator.report.choices:
        return (
            f"Are B's items likelier than A's to bring a {reward} from {users}, who choose items "
            f"as they did in the log, whatever is recommended{assuming}?"
        )
    return (
        f"If {users} took in every item of a slate, as they did the items in the log's rows, "
        f"would B's items get more {reward} than A's{assuming}?"
    )


def faults(a: Episodes, b: Episodes) -> list[str]:
    """Return the reasons for which no lift could answer the question."""
    simulator = a.env.simulator
    found = [*_of_ranker("A", a), *_of_ranker("B", b), *_of_simulator(simulator)]
    if len(a.rollout.users.unique()) < 2:
        found.append("The lift has no interval, since it rests on a single user.")
    return found


def already_logged_shares(a: Episodes, b: Episodes) -> tuple[float, float]:
    """Return the share of each ranker's primary responses that went to users' logged items.

    An env takes those items for new once they have left the history. That is doubtful only if the
    log hardly ever shows an item twice, as one of ratings does not. Otherwise both shares are 0.
    """
    settings, simulator, rows = a.env.settings, a.env.simulator, a.env.simulator.histories
    if a.env.tier == "retention" or settings.repeats != "ignored" or settings.history != "logged":
        return 0, 0
    if not len(rows) or rows.first_showings().float().mean() < 1 - _FEW_REPEATS:
        return 0, 0
    logged = rows.users * simulator.n_items + rows.items

    def share(played: Trajectories) -> float:
        responded = played.feedback[..., simulator.catalogue.behaviours.primary_index]
        pairs = played.users[:, None] * simulator.n_items + played.slates
        pairs = pairs[responded & played.shown[..., None]]
        return int(torch.isin(pairs, logged).sum()) / max(len(pairs), 1)

    return share(a.rollout), share(b.rollout)


def _of_ranker(name: str, episodes: Episodes) -> Iterator[str]:
    shares, simulator = episodes.substitutes, episodes.env.simulator
    if episodes.policy.is_unranked():
        yield (
            f"{name}'s table gives each user the same score for every item, so it would be judged "
            "on an arbitrary order. Check its column `score`."
        )
    if shares["filler"] > _MOST_FILLER:
        needed = int(episodes.rollout.shown.sum(0).max()) * episodes.env.settings.slate_size
        yield (
            f"{shares['filler']:.1%} of {name}'s slots were filled with popular items, where it "
            f"had none of its own to show. It must list, for every user, {needed} items that they "
            "may be shown and have not seen."
        )
    if shares["unknown"] > _MOSTLY:
        yield (
            f"{shares['unknown']:.1%} of {name}'s best items are not in the simulator, so it would "
            "be judged on its later choices. Check its ids, or fit with a lower --min-interactions."
        )
    if shares["repeats"] > _MOSTLY:
        yield (
            f"{shares['repeats']:.1%} of {name}'s items are repeats, which are assumed to get no "
            "response. Show new items, or set env.repeats=allowed if users do respond again."
        )
    report = simulator.report
    if report and report.items_turn_over:
        shown = episodes.rollout.slates[episodes.rollout.shown]
        old = float((simulator.catalogue.item_counts[shown] > 0).float().mean())
        if old > _MOSTLY:
            yield (
                f"The log's items have turned over: those of the training days get only "
                f"{report.known_item_share:.1%} of the responses on the test days, and "
                f"{old:.1%} of {name}'s items are such old ones. Compare rankers that choose among "
                "the items in use at the log's end, as a function can by `requests.now`."
            )


def _of_simulator(simulator: Simulator) -> list[str]:
    if simulator.preset == "paper":
        return ["The paper preset does not describe real users. Fit a simulator without it."]
    if simulator.log is None and isinstance(simulator.model, FittedModel):
        # Stored simulators of format 1 still open, and their verdict could not be checked.
        return [
            "This simulator is from release 0.1.0. It has no selection correction, and keeps no "
            "held-out rows to check it on. Fit it again."
        ]
    return simulator.report.leak_notes() if simulator.report else []
