"""The engine that keeps tensors within a limit. It knows nothing of models, jobs or files of data.

Start reading at `engine.Engine.run`, which handles one operation.
"""
