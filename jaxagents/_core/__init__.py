"""What every part shares: checks that name a leaf, masking and optional imports."""
