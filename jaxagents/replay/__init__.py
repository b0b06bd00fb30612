"""Replay: an index that says which rows to read, apart from the arrays that hold them.

`ring` and `shared` are the two layouts, and `index` finds rows in either. `windows`, `transitions`,
`goals`, `edits` and `intake` plan the verbs from flags and priorities alone. `storage` then
moves the rows, for `buffer` on a device or for `host` in NumPy's memory.
"""
