"""One program per framework. Each takes a `Job` as its only argument."""
