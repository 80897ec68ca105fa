"""Algorithms for operators that have no dimension to cut, written in other operators.

A lowering takes a call and the bytes that it may work on at a time, and runs under the dispatch mode. So each of its
own operations is tiled, deferred and spilled like the user's. It declines with `CannotTile`, before it has written.
"""
