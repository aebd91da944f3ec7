"""KuaiRec's study (Gao et al., 2022): does sparse, biased data pick the wrong winner?"""
