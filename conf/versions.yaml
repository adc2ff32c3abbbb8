# What goes with each torch_xla release. The preflight reads this; it is not a Hydra config.
# Where an installed wheel states its own libtpu or jax pin, that pin wins over this table.
#
# glibc and glibcxx are what the extension's symbols need, which is more than the wheel's
# manylinux_2_28 tag says. The 1.13 and 2.0 wheels were not inspected.
releases:
  "1.13": {python: ["3.7", "3.8"], libtpu: libtpu-nightly==0.1.dev20220930, devices: [TPU, CPU, TPU_C_API]}
  "2.0": {python: ["3.8", "3.10"], libtpu: libtpu-nightly==0.1.dev20230213, devices: [TPU, CPU, GPU, TPU_C_API, TPU_LEGACY]}
  "2.1": {python: ["3.8", "3.11"], libtpu: libtpu-nightly==0.1.dev20230825, glibc: "2.30", glibcxx: 3.4.26, devices: [TPU, CPU, GPU, XPU, NEURON, TPU_C_API, TPU_LEGACY]}
  "2.2": {python: ["3.8", "3.11"], libtpu: libtpu-nightly==0.1.dev20231130, glibc: "2.30", glibcxx: 3.4.26, devices: [TPU, CPU, GPU, CUDA, XPU, NEURON]}
  "2.3": {python: ["3.8", "3.11"], libtpu: libtpu-nightly==0.1.dev20240322, jax: 0.4.26.dev20240322, glibc: "2.30", glibcxx: 3.4.26, devices: [TPU, CPU, CUDA, XPU, NEURON]}
  "2.4": {python: ["3.9", "3.11"], libtpu: libtpu-nightly==0.1.dev20240612, jax: 0.4.29, glibc: "2.30", glibcxx: 3.4.26, devices: [TPU, CPU, CUDA, XPU, NEURON]}
  "2.5": {python: ["3.9", "3.11"], libtpu: libtpu-nightly==0.1.dev20240916, jax: 0.4.33, glibc: "2.30", glibcxx: 3.4.26, devices: [TPU, CPU, CUDA, XPU, NEURON]}
  "2.6": {python: ["3.9", "3.11"], libtpu: libtpu==0.0.7.1, jax: 0.4.38, glibc: "2.30", glibcxx: 3.4.26, devices: [TPU, CPU, CUDA, XPU, NEURON]}
  "2.7": {python: ["3.9", "3.11"], libtpu: libtpu==0.0.11.1, jax: 0.5.3, glibc: "2.30", glibcxx: 3.4.26, devices: [TPU, CPU, CUDA, XPU, NEURON]}
  "2.8": {python: ["3.10", "3.13"], libtpu: libtpu==0.0.17, jax: 0.6.2, glibc: "2.30", glibcxx: 3.4.26, devices: [TPU, CPU, CUDA, XPU, NEURON]}
  "2.9": {python: ["3.10", "3.13"], libtpu: libtpu==0.0.21, jax: 0.7.1, glibc: "2.35", glibcxx: 3.4.30, devices: [TPU, CPU, XPU, NEURON]}

# Combinations that break although no package's metadata forbids them.
# `when` lists requirements that all hold in the broken environment; its first is the culprit.
# `breaks`: `xla` for every torch_xla job, `tpu` for jobs on a TPU, `importers` for jobs that
# import the culprit.
clashes:
  - when: [numpy>=2, torch<2.3]
    breaks: xla
    why: This torch was built against NumPy 1, so every conversion fails with "Numpy is not available".
    install: numpy<2
  - when: [tensorflow, torch-xla>=2.0]
    breaks: importers
    why: This build of TensorFlow loads libtpu when any library imports it, and the job then dies without a message.
    uninstall: tensorflow
    install: tensorflow-cpu
  - when: [tf-nightly, torch-xla>=2.0]
    breaks: importers
    why: This build of TensorFlow loads libtpu when any library imports it, and the job then dies without a message.
    uninstall: tf-nightly
    install: tf-nightly-cpu
  - when: [tensorflow-tpu]
    breaks: importers
    why: This build of TensorFlow loads libtpu when any library imports it, and the job then dies without a message.
    uninstall: tensorflow-tpu
    install: tensorflow-cpu
  - when: [transformers<4.52, torch-xla>=2.7]
    breaks: importers
    why: Its Trainer calls xm.xrt_world_size and xm.get_ordinal, which torch_xla 2.7 removed.
    install: transformers>=4.52
  - when: [accelerate<1.4, torch-xla>=2.7]
    breaks: importers
    why: It calls xm.xrt_world_size and xm.get_ordinal, which torch_xla 2.7 removed.
    install: accelerate>=1.4
  - when: [accelerate<1.4, "torch-xla>=2.6,<2.7"]
    breaks: importers
    why: Its launcher passes a process count to xmp.spawn, which raises "Unsupported nprocs" from torch_xla 2.6 on.
    install: accelerate>=1.4
