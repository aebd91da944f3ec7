site_name: kuaisim
site_description: Simulated users, fitted to real logs, for reinforcement learning in recommendation
use_directory_urls: false  # So that the built site also opens from a disk.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [CHANGELOG.md]
theme:
  name: material
  font: false  # The site loads nothing from the network.
  features: [content.code.copy, navigation.footer, navigation.tabs]
extra_css: [site.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/paper.md
      - tutorials/ab-test.md
  - How-to guides:
      - how-to/install.md
      - how-to/data-sets.md
      - how-to/own-data.md
      - how-to/rankers.md
      - how-to/generative.md
      - how-to/offline.md
      - how-to/serving.md
      - how-to/experiments.md
      - how-to/reports.md
      - how-to/own-algorithm.md
      - how-to/other-plugins.md
      - how-to/clusters.md
      - how-to/troubleshooting.md
  - Reference:
      - reference/glossary.md
      - reference/tasks.md
      - reference/python.md
      - reference/extend.md
      - reference/commands.md
      - reference/experiment-keys.md
      - reference/description-keys.md
      - reference/algorithms.md
      - reference/scenarios.md
      - reference/published-rows.md
      - reference/formats.md
  - Explanation and results:
      - explanation/user-model.md
      - explanation/fidelity.md
      - explanation/verdict.md
      - explanation/scenarios.md
      - explanation/algorithms.md
      - explanation/benchmark.md
      - explanation/off-policy.md
      - explanation/studies.md
      - explanation/performance.md
      - explanation/other-simulators.md
  - CHANGELOG.md
