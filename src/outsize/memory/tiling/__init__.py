"""Running an operation slab by slab, so that its own tensors need not fit.

A rule turns a call into a `TilePlan`, and touches no large tensor. The `executor` runs plans: it has `slabs` choose
their shape, and moves each slab in and out. `memory/operators.py` says which rule an operator has.
"""
