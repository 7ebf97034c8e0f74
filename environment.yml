# micromamba create -f environment.yml, from a clone.
name: rleval-nb
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - ipykernel>=6.29.5,<8
  - ipywidgets>=8.1.5,<9
  - jinja2>=3.1.4
  - jupyterlab>=4.4,<5
  - markdown-it-py>=3.0
  - numpy>=2.0
  - pandas>=2.2.2
  - plotly>=6.1
  - scipy>=1.13
  - tqdm>=4.66
  # conda-forge has no torchrl, so pip installs it, with the torch that it was tested on.
  - pip:
      - torch==2.13.0
      - .[video]
