"""How fusedops is built. It is in the sdist but not in the wheel."""
