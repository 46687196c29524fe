"""The thread that writes the journal. Nothing else changes the card."""
