"""This package reads what a libvirt domain needs, places it, and writes the placement back."""
