# ./lab creates .venv from this file, then installs labkit and its extras with pip.
name: labkit
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pip
  - pytorch-cpu>=2.7.1
  - numpy
  - pandas>=2.1
  - chardet>=7
  - jinja2>=3.1
  - jupyterlab>=4.2
  - ipywidgets>=8.1
  - anywidget
  - matplotlib-base>=3.9
  - pydantic>=2.7
  - pyyaml
  - safetensors>=0.8
  - tqdm
