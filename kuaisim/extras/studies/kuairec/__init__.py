"""KuaiRec's study (Gao et al., 2022): does sparse, biased data pick the wrong recommender?

Start with `study`. `exposure` hides part of a fully observed matrix, `imputation` fills it in, and
`judging` scores conversational methods on the result, in the environment of `dialogue`.
"""
