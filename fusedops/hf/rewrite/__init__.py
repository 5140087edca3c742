"""Copying a class's forward with some globals and statements replaced. rebuild.py makes the copy, from the syntax tree
that syntax.py reads and peephole.py edits.
"""
