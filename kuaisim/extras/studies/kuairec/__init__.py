"""KuaiRec's study (Gao et al., 2022): does sparse, biased data pick the wrong recommender?

Start with `study`. `sparse_data` hides part of a fully observed matrix and fills it in again.
`judging` scores the `methods` on the result, in the environment of `dialogue`.
"""
