"""The pass that feeds every detector, and the calibrated guard."""
