"""The parts of tools/install_matrix.py."""
