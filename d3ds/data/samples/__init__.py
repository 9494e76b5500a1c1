"""From token files to training samples: cutting, packing, masking and scoring them."""
