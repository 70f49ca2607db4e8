"""Turns a user's cell into a step program, and runs that over whole sequences.

recording.py calls the cell and keeps a tape and a script. lowering.py turns the tape into the nodes
of graph.py, whose text is the program. In each later call, script.py checks that the cell is the
same. op.py hands the program to csrc/program, and reference.py is the same in plain PyTorch.
running.py joins these for one call. Under a tracer, hidden.py keeps the recording out of the graph,
and under dynamo, compiled.py first turns the cell into a subgraph, which stands for it.
"""
