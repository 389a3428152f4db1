"""The text that models are calibrated and evaluated on."""
