"""Running a call: checks, the pipeline, the chunk driver, autograd and buffers."""
