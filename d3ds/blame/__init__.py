"""`d3ds blame` ranks the trained documents by how far their gradients point along a query's.

`watch` has stored each sample's sketch as it was trained. The query's direction goes through the
same projection, and a sample's score is the cosine of the two. A plain product would favour long
and badly predicted samples, whatever the query.
"""
