"""Telling whether a model trains exactly."""
