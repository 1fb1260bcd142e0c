"""The checks that hardware.py runs."""
