channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  # PyPI's torch brings several gigabytes of CUDA libraries, and Binder has no GPU.
  - pytorch-cpu=2.13
  - torchvision=0.28=cpu*
  - libjpeg-turbo>=3
