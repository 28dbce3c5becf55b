"""Trains again, in one process on the controller, on what a run's history says was trained on."""
