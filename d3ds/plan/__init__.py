"""The window loop. It holds no model: measuring is a function that it is given."""
