"""Proxies: models with a useful gradient that stand for a defence. Start at finding.py."""
