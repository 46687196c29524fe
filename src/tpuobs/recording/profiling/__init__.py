"""XProf captures: of a block, of chosen steps, or on request."""
