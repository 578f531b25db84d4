"""The model as attacks search it: bridged, calibrated and smoothed. Start at search_model.py."""
