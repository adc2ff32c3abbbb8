# What one process says because another has failed.

- id: broken_pool
  tier: echo
  match: [BrokenProcessPool, process pool was terminated abruptly]
  cause: A worker of the process pool died, and the pool does not say why.
  fix: >-
    Look above this line for the worker's own error. If there is none, check `dmesg` for an
    out-of-memory kill, or run with recipe=script, which reports each rank's end.

- id: closed_queue
  tier: echo
  match:
    - Queue ... is closed
    - handle is closed
    - BrokenPipeError
    - EOFError
    - _queue.Empty
    - cannot schedule new futures after
  cause: A queue or a pipe closed, because the process at its other end had gone.
  fix: &other_log Find the process that failed first, and read its log.

- id: rendezvous_broken
  tier: echo
  match: [Failed to meet rendezvous, "mesh_service.cc ... WaitForConnected"]
  cause: XRT's mesh master (ordinal 0) had crashed or finished while other ranks still needed it.
  fix: >-
    Look for its error. If it has none, end the worker function with xm.rendezvous() and keep ordinal 0
    alive a little longer.

- id: peer_closed
  tier: echo
  match:
    - Connection closed by peer
    - Connection reset by peer
    - Connection closed by remote peer
    - gloo ... Read error
    - Gloo connectFullMesh failed
    - Socket closed
    - failed to recv, got 0 bytes
    - remote process exited or there was a network error
    - NCCL communicator was aborted
    - stopped sending heartbeats
    - distributed service detected fatal errors
  cause: A peer closed its connection, as it does when it fails or exits.
  fix: *other_log

- id: connection_refused
  tier: echo
  match: [Connection refused, transport error, failed to connect to all addresses]
  cause: Nothing answers at an address. The server or shard behind it has died, or was never started.
  fix: Read that server's log. If it is running, check that both sides use the same host and port.

- id: worker_exited
  tier: echo
  match:
    - ProcessExitedException
    - ChildFailedError
    - "process <n> terminated with exit code"
    - exits with return code
    - DataLoader worker ... exited unexpectedly
    - "Shard <n> failed to start"
    - "Shard <n> crashed"
    - ShardCannotStart
    - ShardFailed
    - Engine core initialization failed
    - Engine process failed to start
    - EngineDeadError
    - AsyncEngineDeadError
    - RayActorError
    - ActorDiedError
    - died unexpectedly
    - WorkerProc initialization failed
    - ProcessRaisedException
    - Process <n> terminated with the following error
    - An issue was found when launching the training
    - returned non-zero exit status
    - server crashed for some reason
    - EngineCore failed to start
  cause: The launcher saw one of its workers end.
  fix: Look above this line, or in that worker's log, for its own error.

- id: client_at_exit
  tier: echo
  match:
    - "Check failed: !was_initialized"
    - ComputationClient already initialized
    - ComputationClient can only be initialized once
    - InitializeComputationClient() can only be called once
  cause: torch_xla tried to start its runtime again at exit, because the first start had failed.
  fix: Look above this line for the first error.

- id: terminated
  tier: echo
  match: [SIGTERM received, "got signal: 15", with signal SIGTERM, Cancelled by TearDown]
  cause: The process was told to end, by its launcher after another rank failed, or by a scheduler.
  fix: Look for the first rank's error. If there is none, check for a preemption or a time limit.

- id: aborted
  tier: echo
  match: [SIGABRT, signal 6, Aborted (core dumped), "Fatal Python error: Aborted"]
  cause: The process aborted, as native code does after a fatal error.
  fix: Look above this line for that error. libtpu writes its own to /tmp/tpu_logs.
