"""What an update is made of: the model's contract, the sample order, the passes, and the rest."""
