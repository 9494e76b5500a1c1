"""The DeepSpeed backend. Every private attribute of DeepSpeed that d3ds uses is in this package."""
