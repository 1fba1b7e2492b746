"""transform_dataset: a function over every sample, into tar shards, on this machine or on Ray."""
