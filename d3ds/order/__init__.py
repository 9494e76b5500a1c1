"""Which samples each step draws, before any policy regroups or reorders them.

Two values hold it all. A `Segment` is a stretch of steps with one batch size and one set of
weights. A `Cursor` says which samples of one source have been trained. A `Mixture` takes each
slot's source from the segments, and that source's next untrained sample from its cursor.
"""
