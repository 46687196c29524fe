"""Is this host, or this slice, ready to train?"""
