"""The training objective: unrolling a head, its losses and its optimizer."""
