"""The session task for one user, written slowly and plainly from its specification.

It takes the fitted weights and the random numbers, and shares no code with the fast step.
"""

from fractions import Fraction

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class PlainUser:
    def __init__(self, simulator, user, settings):
        self.settings, self.exclusions = settings, simulator.model.link.exclusions
        self.w = w = {name: t.double().numpy() for name, t in simulator.model.state_dict().items()}
        self.catalogue, self.similarity = simulator.catalogue, simulator.similarity.double().numpy()
        self.decay, self.prior = sigmoid(w["decay_logits"]), np.exp(w["log_prior_mass"])
        codes = self.catalogue.user_attributes.codes[user].tolist()
        self.profile = sum(w["user_features"][code] for code in codes if code)

        log = simulator.histories.select(simulator.histories.users == user)
        self.history = list(zip(log.items.tolist(), log.feedback.int().tolist(), strict=True))
        usual = trace = self.mass = 0
        for item, feedback in self.history:
            usual = self.decay * usual + self.evidence(item, w["usual_rates"][item])
            trace = self.decay * trace + self.surprise(item, feedback)
            self.mass = self.decay * self.mass + 1
        self.usual = usual / (self.mass + self.prior)
        self.origin = self.means = trace / (self.mass + self.prior)
        self.temper, self.requests = Fraction(settings.initial_temper), 0
        self.session = []

    def item(self, item):
        codes = self.catalogue.item_attributes.codes[item].tolist()
        return self.w["item_own"][item] + sum(self.w["item_features"][c] for c in codes if c)

    def evidence(self, item, feedback):
        w, rates = self.w, self.catalogue.base_rates.double().numpy()
        scaled = (feedback - rates) / np.maximum(np.sqrt(rates * (1 - rates)), 0.1)
        added, gated = np.split(w["item_evidence.weight"] @ self.item(item), 2)
        of_feedback = w["feedback_evidence.weight"] @ scaled + w["feedback_evidence.bias"]
        return added + of_feedback + gated * (w["feedback_gate.weight"] @ scaled)

    def surprise(self, item, feedback):
        return self.evidence(item, feedback) - self.evidence(item, self.w["usual_rates"][item])

    def respond(self, item, noise):
        w, vector, means = self.w, self.item(item), self.usual + self.means
        hidden = w["hidden.weight"] @ means + w["hidden.bias"] + self.profile
        user = w["output.weight"] @ (hidden * sigmoid(hidden)) + w["shortcut.weight"] @ means
        feedback = []
        for f, number in enumerate(noise):
            score = (w["gates"][f] * user[:32]) @ vector[:32] + user[32 + f] + vector[32 + f]
            logit = w["link.scale"][f] * score + w["link.bias"][f]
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
        evidence = np.mean([self.surprise(*pair) for pair in shown], axis=0)
        trace = self.means * (self.mass + self.prior)
        for _ in slate:
            trace, self.mass = self.decay * trace + evidence, self.decay * self.mass + 1
        self.means = self.origin + settings.kappa * (trace / (self.mass + self.prior) - self.origin)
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
