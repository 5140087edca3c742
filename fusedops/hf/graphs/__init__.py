"""Replaying a model's layers from CUDA graphs, for batches of any shape.

patch.py decides whether a call is replayed, and snapshot.py notices when a layer has changed. batch.py turns a layer's
arguments into one row of a rounded size, replay.py runs its forward and backward on that, and pool.py holds the memory.
"""
