"""Find a model's layers in the torch calls of its forward pass, and read their neurons on data.

A pass is recorded as a graph (``_watch``). ``_weights`` finds the layers in it, ``_flow`` follows each one's outputs,
and ``_neurons`` picks the value to measure. Later passes only read those values (``_traced_model``).
"""
