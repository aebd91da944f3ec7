"""The default response model, a hierarchical logistic model with a posterior over each effect.

Start with `model`, which is what an env steps. `inference` fits it by variational Bayes: the logit
is a sum of `terms`, and each term has a table of `effects` whose prior is learned.
"""
