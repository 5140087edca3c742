"""Rebuilding a class's forward from its source, with some globals and statements exchanged."""
