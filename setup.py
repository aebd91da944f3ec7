"""Ship experiments/ as kuaisim/ready, for `kuaisim init`. All else is in pyproject.toml.

pyproject.toml cannot both find the packages and add one from another folder.
"""

from setuptools import find_namespace_packages, setup

setup(
    packages=[*find_namespace_packages(include=["kuaisim*"]), "kuaisim.ready"],
    package_dir={"kuaisim.ready": "experiments"},
)
