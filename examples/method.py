"""A custom conversational recommender.

kuaisim study kuairec KuaiRec --method examples.method:OneQuestion
"""

from kuaisim.extend import Method


class OneQuestion(Method):
    """Asks once, about the candidates' commonest other tag. Then shows the most liked items."""

    def __init__(self, training):
        super().__init__(training)
        self.likes = training.items.bincount(minlength=len(training.tags))

    def scores(self, dialogues):
        return self.likes[dialogues.items]

    def ask(self, dialogues, scores):
        if dialogues.turn > 0:
            return super().ask(dialogues, scores)
        return (dialogues.tags.sum(0) * ~dialogues.confirmed).argmax(1)
