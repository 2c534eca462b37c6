"""Trains any objective on any mesh, with checkpoints and exact resumption.

`setup` applies a config to a dataset, and `trainer` trains it in a run directory. Each step's batch
comes from `input_pipeline` and `packing`, and `loop` passes it to the functions in `train_step`.
`resume` checks that a checkpoint may be continued, and `run` opens a finished run.
"""
