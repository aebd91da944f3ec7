"""The response models, one in each file, and the parts that they share.

Start with `base`, and then `recurrent`, the default. A model gives a score for each behaviour, and
a `link` turns the scores into feedback. `training` fits a model to the items that users were shown,
and `choice` has its own fit, to a log of positives. To add a model, write a file and list it in
`registry`.
"""
