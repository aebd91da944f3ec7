"""The session task for one user, written slowly and plainly from its specification.

It takes the fitted weights and the random numbers, and shares no code with the fast step.
"""

from fractions import Fraction

import numpy as np
from scipy.special import ndtri


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class PlainUser:
    def __init__(self, simulator, user, settings, uniform):
        """`uniform` has a number for each of the user's traits."""
        self.settings, self.exclusions = settings, simulator.model.link.exclusions
        self.w = w = {name: t.double().numpy() for name, t in simulator.model.state_dict().items()}
        self.catalogue, self.similarity = simulator.catalogue, simulator.similarity.double().numpy()
        self.traits = w["user_means"][user] + w["user_stds"][user] * ndtri(uniform)
        self.tastes = len(self.traits) - 7
        self.mean_squares = (w["user_means"] ** 2 + w["user_stds"] ** 2).mean(0)

        log = simulator.histories.select(simulator.histories.users == user)
        self.history = list(zip(log.items.tolist(), log.feedback.int().tolist(), strict=True))
        self.temper, self.requests = Fraction(settings.initial_temper), 0
        self.session = []

    def respond(self, item, noise):
        w, feedback = self.w, []
        means, stds = w["item_means"][item], w["item_stds"][item]
        for f, number in enumerate(noise):
            logit = w["link.bias"][f] + self.traits[self.tastes + f] + means[self.tastes + f]
            variance = stds[self.tastes + f] ** 2
            for taste in range(self.tastes):
                loading = w["loadings"][taste, f]
                logit += self.traits[taste] * means[taste] * loading
                variance += self.mean_squares[taste] * (stds[taste] * loading) ** 2
            logit += variance * w["skews"][f] / 2  # This keeps the item's mean rate over worlds.
            logit += sum(w["link.links"][g, f] for g, fired in enumerate(feedback) if fired)
            occurs = number < sigmoid(logit)
            for earlier, earlier_occurs, later, later_occurs in self.exclusions:
                if later == f and feedback[earlier] == earlier_occurs:
                    occurs = not later_occurs
            feedback.append(int(occurs))
        return feedback

    def step(self, slate, noise):
        """Returns the feedback, the reward and whether the user leaves."""
        settings, feedback = self.settings, []
        visible = [item for item, _ in self.history[-50:]]
        for slot, item in enumerate(slate):
            others = slate[:slot] + slate[slot + 1 :]
            cosines = [self.similarity[item] @ self.similarity[other] for other in others]
            bored = noise[slot][0] < settings.rho * max(np.mean(cosines or [0]), 0)
            repeated = (
                settings.repeats == "ignored" and item in visible + self.session + slate[:slot]
            )
            feedback.append([0] * 7 if bored or repeated else self.respond(item, noise[slot][1:]))

        shown = list(zip(slate, feedback, strict=True))
        self.history += shown
        self.session += slate
        self.requests += 1

        weights = settings.reward_weights or {"is_click": 1}
        weights = [Fraction(weights.get(name, 0)) for name in self.catalogue.behaviours.names]
        reward = sum(w * y for row in feedback for w, y in zip(weights, row, strict=True)) / len(
            slate
        )
        self.temper += min(max(reward - 2, -2), 0)
        return feedback, float(reward), self.temper < 1

    def observation(self, user):
        recent = self.history[-50:]
        padding = 50 - len(recent)
        items = [-1] * padding + [item for item, _ in recent]
        codes = [0] * padding + [sum(y * 2**f for f, y in enumerate(row)) for _, row in recent]
        return [user, self.requests, 0, 0, *items, *codes]
