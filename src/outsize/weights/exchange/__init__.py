"""Passing versions of weights between processes that share nothing but a folder or a bucket."""
