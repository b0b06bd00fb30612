"""Replay: one index with a head for each lane, on a device or in NumPy's memory.

`index` is the state, and finds rows in it. `adding`, `reads` and `edits` are the verbs, as plain
functions of that state. `buffer` offers them on a device. `host` offers them over arrays from
`host_memory`, which `snapshots` saves.
"""
