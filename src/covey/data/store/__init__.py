"""Covey's own store: Arrow pages in client order, with an index on disk. `docs/formats.md` has the layout."""
