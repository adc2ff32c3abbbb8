# Public reports of set-up failures. The summaries, and the hosts that imitate them, are
# model-written from excerpts of the threads. docs/checks.md takes its counts from here.
#
#   given:    calls of tests.preflight.machine.Machine, in order
#   expect:   every check that must complain, and `says`, words that the first must use
#   test:     instead of those, the function in test_reports.py that arranges it
#   unseen:   why no check can see it beforehand
- url: https://github.com/pytorch/xla/issues/2259
  fault: torch and torch_xla from different builds
  given: {install: {torch: 2.8.0.dev20250501+cpu}}
  expect: {versions.torch: warn}
  says: [undefined symbol]
- url: https://github.com/pytorch/xla/issues/8292
  fault: torch_xla installed beside the notebook's older torch
  given: {release: 2.5.1, install: {torch: 2.4.1+cu121}}
  expect: {versions.torch: fail}
  says: [torch 2.4.1+cu121, torch_xla 2.5.1, "'torch==2.5.*'"]
- url: https://github.com/pytorch/xla/issues/6372
  fault: conda's libpython is not on the loader's path
  test: test_libpython_off_the_loaders_path
- url: https://github.com/secretflow/spu/issues/741
  fault: Ubuntu 18.04's glibc is too old
  given: {release: 2.2.0, interpreter: {version: 3.10.13, glibc: "2.27"}}
  expect: {versions.glibc: fail}
  says: ["2.27", "2.30"]
- url: https://github.com/ai4d-iasc/trixie/issues/97
  fault: conda's libstdc++ is too old
  test: test_old_libstdcxx_first_on_the_loaders_path
- url: https://github.com/pytorch/xla/issues/6949
  fault: libtpu is newer than the pin
  given: {tpu_vm: v4-8, release: 2.2.0, install: {libtpu-nightly: 0.1.dev20240403}}
  expect: {versions.libtpu: warn}
  says: [0.1.dev20240403, libtpu-nightly==0.1.dev20231130]
- url: https://github.com/Kaggle/docker-python/pull/1499
  fault: jax pulled in another libtpu
  given:
    tpu_vm: v5litepod-8
    install: {libtpu: 0.0.23, jax: [0.7.2, 'libtpu==0.0.23.*; extra == "tpu"']}
  expect: {versions.libtpu: warn}
  says: [jax 0.7.2 asks for libtpu==0.0.23.*, install libtpu==0.0.17]
- url: https://github.com/pytorch/xla/issues/5625
  fault: several copies of libtpu
  given: {tpu_vm: v3-8, install: {libtpu-nightly: 0.1.dev20230213}}
  expect: {versions.libtpu_copies: warn, versions.libtpu: warn}
  says: [libtpu 0.0.17, libtpu-nightly 0.1.dev20230213]
- url: https://github.com/google-research/t5x/issues/1223
  fault: old generated code under protobuf 4
  given: {install: {tensorboard: 2.8.0, protobuf: 4.22.1}}
  needs: {packages: [tensorboard]}
  expect: {versions.known_clashes: fail}
  says: [protobuf<3.21]
- url: https://github.com/huggingface/transformers/issues/37301
  fault: a library calls functions that 2.7 removed
  given: {release: 2.7.0, install: {transformers: 4.51.0}}
  expect: {versions.known_clashes: warn}
  says: [xrt_world_size, transformers>=4.52]
- url: https://github.com/huggingface/transformers/issues/28609
  fault: TensorFlow loads libtpu
  given: {tpu_vm: v3-8, install: {tensorflow: 2.15.0, transformers: 4.53.0}}
  needs: {packages: [transformers]}
  expect: {versions.known_clashes: fail}
  says: [install tensorflow-cpu]
- url: https://github.com/pytorch/xla/issues/8793
  fault: jax takes the TPU first
  given: {tpu_vm: v4-8, install: {jax: 0.6.2}}
  needs: {packages: [jax]}
  expect: {versions.jax: warn}
  says: [hangs]
- url: https://github.com/jax-ml/jax/issues/10192
  fault: another user's lock file
  test: test_lock_file_of_another_user
- url: https://github.com/pytorch/xla/issues/3947
  fault: a leftover process holds /dev/accel0
  given: {tpu_vm: v3-8, holder: /dev/accel0}
  expect: {devices.holders: fail}
  says: [pid 4242, python train.py, kill 4242]
- url: https://github.com/vllm-project/vllm/pull/18282
  fault: a parallel job holds /dev/vfio/0
  given: {tpu_vm: v6e-8, holder: /dev/vfio/0}
  expect: {devices.holders: fail}
  says: [/dev/vfio/0]
- url: https://github.com/AI-Hypercomputer/jetstream-pytorch/pull/163
  fault: the launching process took the chips
  test: test_own_process_holds_a_chip
- url: https://github.com/pytorch/xla/issues/9753
  fault: the VM's image has no driver for v6e
  given: {tpu_vm: {kind: v6e-8, driver: false, files: false}}
  expect: {devices.files: fail}
  says: [no driver, --version=v2-alpha-tpuv6e]
- url: https://github.com/jax-ml/jax/issues/13260
  fault: device files are gone after a restart
  given: {tpu_vm: {kind: v2-8, files: false}}
  expect: {devices.files: fail}
  says: [0 of the 4, /dev/accelN]
- url: https://github.com/google/gemma_pytorch/issues/25
  fault: a container without the device files
  given: {tpu_vm: {kind: v4-16, files: false}}
  expect: {devices.files: fail}
  says: [--privileged]
- url: https://github.com/pytorch/xla/pull/7816
  fault: the log folder cannot be written
  given: {tpu_vm: v4-8, variables: {TPU_LOG_DIR: /dev/null/logs}}
  expect: {resources.log_folder: warn}
  says: [TPU_LOG_DIR]
- url: https://github.com/jax-ml/jax/issues/30834
  fault: libtpu cannot map memory on a new VM
  unseen: No cause is known. A low limit on locked memory warns, but only the probe can tell.
- url: https://github.com/horovod/horovod/issues/540
  fault: too few open files for the loader
  given: {limits: 256}
  needs: {open_files: 2000}
  expect: {resources.open_files: fail}
  says: [ulimit -n]
- url: https://github.com/pytorch/pytorch/issues/5040
  fault: shared memory runs out
  needs: {shared_memory_bytes: 1000000000000000000}
  expect: {resources.shared_memory: fail}
  says: [--shm-size]
- url: https://github.com/pytorch/xla/issues/6331
  fault: XRT is configured for a release without it
  given: {release: 2.1.0, tpu_vm: v3-8, variables: {XRT_TPU_CONFIG: "localservice;0;127.0.0.1:$closed"}}
  expect: {mesh.xrt_leftovers: fail}
  says: [has no XRT, refused, export PJRT_DEVICE=TPU]
- url: https://github.com/pytorch/xla/issues/2035
  fault: XRT is not configured
  given: {release: "1.13"}
  expect: {runtime.selection: fail}
  says: [Missing XLA configuration, export XRT_TPU_CONFIG]
- url: https://github.com/pytorch/xla/issues/5258
  fault: XRT assumes 8 devices on v4
  given: {release: "2.0", tpu_vm: v4-8, variables: {XRT_TPU_CONFIG: "localservice;0;127.0.0.1:$free"}}
  expect: {runtime.xrt_devices: fail}
  says: [export TPU_NUM_DEVICES=4]
- url: https://github.com/pytorch/xla/issues/4115
  fault: a TPU flag has no effect, so the XRT mesh master finishes early on the CPU
  unseen: Every endpoint answers. The harness refuses unknown keys, and has one key for the device.
- url: https://github.com/pytorch/xla/issues/3716
  fault: the XRT mesh master returns before the workers connect
  unseen: It is a race inside the job. `explain` names it afterwards.
- url: https://github.com/pytorch/xla/issues/2604
  fault: XRT_TPU_CONFIG does not lead to the TPU
  given: {release: "1.13", variables: {XRT_TPU_CONFIG: "tpu_worker;0;127.0.0.1:$closed"}}
  expect: {mesh.xrt_endpoints: fail}
  says: [refused, 300 s, client mesh master]
- url: https://github.com/pytorch/xla/issues/2190
  fault: the XRT mesh master exits during the last rendezvous
  unseen: It is a race at the end of the job.
- url: https://github.com/huggingface/transformers/issues/28204
  fault: Kaggle presets per-process variables
  given: {gke_pod: v3-8, variables: {TPU_PROCESS_ADDRESSES: local, CLOUD_TPU_TASK_ID: "0"}}
  expect: {mesh.inherited: warn}
  says: [unset TPU_PROCESS_ADDRESSES CLOUD_TPU_TASK_ID]
- url: https://github.com/vllm-project/vllm/issues/9538
  fault: the metadata server refuses connections
  given: {tpu_vm: v5litepod-8, variables: {GCE_METADATA_HOST: "127.0.0.1:$closed"}}
  expect: {mesh.metadata: fail}
  says: [refused, TPU_SKIP_MDS_QUERY]
- url: https://github.com/pytorch/xla/issues/9449
  fault: the metadata server hangs
  given: {tpu_vm: v4-8, variables: {GCE_METADATA_HOST: "127.0.0.1:$silent"}}
  expect: {mesh.metadata: fail}
  says: [timed out]
- url: https://github.com/pytorch/xla/issues/7714
  fault: a script on one host of a v3 pod, with TPU_HOST_BOUNDS=1,1,1
  given: {tpu_vm: v3-32, variables: {TPU_HOST_BOUNDS: "1,1,1"}}
  expect: {mesh.topology: warn}
  says: [4 hosts, harness pod]
- url: https://github.com/jax-ml/jax/issues/19971
  fault: a job started on one host of a v4-32
  test: test_job_started_on_one_host_of_a_pod
- url: https://github.com/jax-ml/jax/issues/12456
  fault: one host crashes inside libtpu, and the rest wait
  unseen: Nothing shows until libtpu starts. The probe then fails, and stops every host.
- url: https://github.com/ray-project/ray/pull/62893
  fault: stale MEGASCALE_ variables after a preemption
  given:
    gke_pod: v5litepod-16
    variables: {MEGASCALE_NUM_SLICES: "2", MEGASCALE_SLICE_ID: "2"}
  expect: {mesh.multislice: fail}
  says: [MEGASCALE_SLICE_ID=2]
- url: https://github.com/jax-ml/jax/issues/35905
  fault: the firewall blocks a port between hosts
  test: test_firewall_between_hosts
- url: https://github.com/huggingface/accelerate/issues/3245
  fault: a port is taken
  test: test_port_in_use
- url: https://github.com/fauxpilot/fauxpilot/issues/119
  fault: a service listens on another port than its client expects
  keys: {preflight.services: ["127.0.0.1:$closed"]}
  expect: {services.reachable: fail}
  says: [refused, correct the port]
- url: https://github.com/huggingface/accelerate/issues/3304
  fault: a launcher passes nprocs=8
  given: {release: 2.6.1, install: {accelerate: 1.2.1}}
  expect: {versions.known_clashes: warn}
  says: [Unsupported nprocs]
- url: https://github.com/pytorch/xla/issues/7765
  fault: the script lists devices before xmp.spawn
  unseen: It is the order of calls in a script. The launcher never starts the runtime.
- url: https://github.com/pytorch/xla/issues/9735
  fault: the script touches a device before it switches SPMD on
  unseen: It is the order of calls in a script. The harness switches SPMD on first.
- url: https://github.com/hydra-ecosystem/hydra/issues/1252
  fault: the worker function cannot be pickled under a Hydra launcher
  unseen: It lies in the script. The harness's own worker function is in an importable module.
- url: https://github.com/jax-ml/jax/issues/15616
  fault: a TPU flag in XLA_FLAGS
  given: {variables: {XLA_FLAGS: --xla_tpu_spmd_rng_bit_generator_unsafe=1}}
  expect: {runtime.flags: fail}
  says: [export LIBTPU_INIT_ARGS=--xla_tpu_spmd_rng_bit_generator_unsafe=1]
- url: https://github.com/pytorch/xla/issues/1870
  fault: a copy of the model in each process fills host memory
  given: {tpu_vm: v5litepod-8, memory: 16}
  needs: {process_bytes: 2300000000}
  expect: {resources.memory: fail}
  says: [24 GB, 16 GB, 8 x 3 GB]
- url: https://github.com/deepspeedai/DeepSpeed/issues/4239
  fault: state kept on the host fills its memory
  given: {memory: 64}
  needs: {device_bytes: 96000000000}
  expect: {resources.memory: fail}
  says: [96.7 GB, 64 GB]
- url: https://github.com/webaverse/app/issues/1355
  fault: the model does not fit a v2 device
  given: {tpu_vm: v2-8}
  needs: {device_bytes: 12100000000}
  expect: {resources.device_memory: fail}
  says: [12.1 GB, 8.59 GB]
- url: https://github.com/huggingface/text-generation-inference/issues/1354
  fault: attention heads do not divide over the shards
  unseen: It takes the model's own config, so it is a recipe's check. No recipe here shards heads.
- url: https://github.com/deepspeedai/DeepSpeed/issues/1332
  fault: the hidden size does not divide over the devices
  unseen: It takes the model's own config, so it is a recipe's check. No recipe here shards heads.
