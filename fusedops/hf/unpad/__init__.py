"""Training on a padded batch without its padding.

patch.py decides from the labels which tokens to keep, backbone.py runs the layers on those, and probe.py checks that a
model, as outline.py copies it, gives the same that way.
"""
