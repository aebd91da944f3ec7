"""The default response model, a hierarchical logistic model with a posterior over each effect.

Start with `model`, which is what an env steps. `fit` runs `inference`, which is variational Bayes:
the logit is a sum of `terms`, and each term has a table of `effects` whose prior is learned.
"""
