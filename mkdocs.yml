site_name: rleval_nb
site_description: Evaluate a reinforcement-learning policy while it trains in a Jupyter notebook
strict: true
use_directory_urls: false  # so that the built pages also open as files

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site makes no requests to other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

extra_css: [assets/manual.css]

# The pages are plain GitHub Markdown, so no extension may add syntax.
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Home: README.md
  - Install: install.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Stable-Baselines3: how-to/stable-baselines3.md
      - TorchRL: how-to/torchrl.md
      - Your own training loop: how-to/own-loop.md
      - Several tasks: how-to/tasks.md
      - Stopping training: how-to/stopping.md
      - Checkpoints: how-to/checkpoints.md
      - A study: how-to/study.md
      - A cluster: how-to/cluster.md
  - Look it up:
      - Findings: findings.md
      - Dashboard: dashboard.md
      - Evaluator and tasks: reference/evaluator.md
      - Runs and results: reference/results.md
      - Studies and comparisons: reference/comparisons.md
      - The rleval command: reference/command.md
      - Limits: limits.md
  - How it works:
      - What a score means: numbers.md
      - Policies: policies.md
      - Normalisers: normalisers.md
      - Training curves: training.md
      - Background work: backends.md
      - Stored runs: stored-runs.md
      - Statistics of one run: statistics.md
      - Statistics of a study: studies.md
      - Performance: performance.md
      - Differences from TorchRL: switching.md
  - More:
      - Example notebooks: notebooks.md
      - Architecture: architecture.md
