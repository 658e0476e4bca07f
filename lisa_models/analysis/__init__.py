"""Looking at models: their attention, cost and speed, the paper's tables, and export."""
