from nbloader.sources.shards.written import written_samples  # noqa: F401
