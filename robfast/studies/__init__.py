"""The analyses of the ACG and CR papers, on any model."""
