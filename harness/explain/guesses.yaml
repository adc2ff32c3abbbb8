# For an error that no signature knows. The first entry that fits is shown, as a guess.
# `frames` tests the deepest frame, written after "package NAME" or "user code".
# `match` tests "kind exception", "kind fatal" or "kind signal", and then its type and message.

- id: interrupted
  match: [KeyboardInterrupt]
  cause: Someone interrupted the job, perhaps because it hung here.
  fix: If it waited in a collective, check that every rank makes the same calls.

- id: rejected_graph
  match: [INVALID_ARGUMENT]
  cause: XLA rejected the shapes, types or arguments of an operation.
  fix: &find_operation >-
    Run the same step on CPU tensors for torch's own message, or with XLA_HLO_DEBUG=1, which puts the
    source line of each operation into the graph.

- id: lazy_failure
  frames: [torch_xla.py ... in sync, in mark_step, parallel_loader.py, _tensor_str.py]
  match: [RuntimeError, ValueError]
  cause: The traced graph failed when it was run, so the faulty operation is earlier in the step.
  fix: *find_operation

- id: lost_peer
  match: ["UNAVAILABLE:", "DEADLINE_EXCEEDED:", "CANCELLED:"]
  cause: Another process or host stopped answering.
  fix: Read the other hosts' logs, and check that the TPU was not preempted.

- id: native_failure
  match: [kind fatal]
  cause: Native code stopped the process.
  fix: Rule out mismatched versions with `harness doctor`. If they match, report this line upstream.

- id: at_import
  frames: [package ... in <module>]
  cause: "{package} failed while it was imported, as it does beside a package of another period."
  fix: Run `harness doctor` with the script, which names the requirements that do not hold.

- id: in_loader
  frames: [torch/utils/data, package datasets, package PIL, torchvision/transforms]
  cause: Reading or batching the data failed.
  fix: Iterate over the loader alone, with num_workers=0, to find the sample.

- id: in_checkpoint
  frames: [serialization.py, safetensors, orbax, distributed/checkpoint, distributed_checkpoint]
  cause: A checkpoint could not be written or read.
  fix: Save CPU tensors, to a place that every host sees, and load with the model that was saved.

- id: in_compile
  frames: [_dynamo, _inductor, _functorch, torch/fx]
  cause: torch.compile or torch.export could not handle this code.
  fix: Run without it to see whether the code is sound. On XLA use backend="openxla", or torch_xla.compile.

- id: in_kernel
  frames: [pallas, pallas_kernels, custom_kernel.py, splash_attention]
  cause: A Pallas kernel does not take these shapes, types or options.
  fix: Check the argument that the message names, and use the jax that torch_xla pins.

- id: in_sharding
  frames: [distributed/spmd, distributed/fsdp, spmd_fully_sharded_data_parallel]
  cause: torch_xla could not shard this tensor or module as asked.
  fix: Compare the mesh, the partition spec and the tensor's shape, and call xr.use_spmd() first.

- id: in_torch_xla
  frames: [package torch_xla]
  cause: torch_xla does not take what this call gave it.
  fix: Compare the call with the installed release, for which `harness doctor` checks a script.

- id: in_own_code
  frames: [user code]
  cause: The job's own code raised this, or a built-in that it called did.
  fix: Read that line. If it also fails on CPU tensors, the fault has nothing to do with XLA.

- id: in_library
  frames: [package]
  cause: "{package} does not take what it was given, or does not support XLA on this path."
  fix: Check the arguments of your call, and try the step on CPU tensors and with a newer release.

- id: unplaced
  cause: This error ended the job, and the log does not show where it was raised.
  fix: Keep the whole of standard error (2>&1), and set PYTHONFAULTHANDLER=1.
