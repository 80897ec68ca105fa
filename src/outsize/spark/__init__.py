"""Training and predicting on Spark."""

import importlib.util

if not importlib.util.find_spec("pyspark"):
    raise ImportError('outsize.spark needs PySpark: pip install "outsize[spark]"')

from outsize.spark.planning import plan
from outsize.spark.predicting import predict
from outsize.spark.training import fit

__all__ = ["fit", "plan", "predict"]
