"""Running an operation slab by slab, so that its own tensors need not fit.

`table` says which rule tiles which operator. A rule describes its passes to the `executor`, which has
`slabs` choose their shape and then moves each slab in and out.
"""
