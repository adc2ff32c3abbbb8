# Lines that look like failures, and that healthy jobs print. No signature matches such a line.

# Libraries that are optional.
- Could not load dynamic library
- dlerror
- cannot be preloaded
- Failed to load image Python extension
- NET/Plugin
- TUNER/Plugin
- Could not import SGMV kernel
- No CUDA runtime is found
- pip's dependency resolver does not currently take into account

# tensorflow and jax on a host without a GPU.
- Unable to register ... factory
- failed call to cuInit
- computation placer already registered
- Unable to initialize backend 'cuda'
- Unable to initialize backend 'rocm'
- xla_bridge.py:<n>] Unable to initialize backend

# libtpu and XRT.
- Could not set metric server port
- is neither a type of a primitive operation
- OpKernel ... for unknown op
- libtpu.so already in used by another process
- Remote crash gathering
- oauth2_credentials.cc
- authentication bearer token
- Compute Engine Metadata server unavailable

# Slow is not stuck.
- slow_operation_alarm.cc
- Very slow compile
- Thread is unstuck
