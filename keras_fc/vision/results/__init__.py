"""What a run leaves: its model, scores and report, and predictions."""
